"""What a LoRA adapter's GGUF file says of itself. Whatever would end the engine's process is refused here."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.storage.model_file import FLOAT, NOT_WHOLE, STRING, read_contents
from llmuxd.protocol.limits import KIB

_LONGEST_TEXT = 128 * KIB
_TENSOR_TYPES = {0, 1, 2, 8, 30}  # F32, F16, Q4_0, Q8_0 and BF16


class AdapterHeader(NamedTuple):
    base: str | None  # the name that its base model was published under
    model: str | None  # the name of the served model that it was tuned for
    system: str | None
    tools: list[dict[str, Any]] | None
    tensor_count: int


def read_adapter(path: Path) -> AdapterHeader:
    """Raises ValueError, with the cause."""
    if not (contents := read_contents(path, _LONGEST_TEXT + 1)):
        raise ValueError(NOT_WHOLE)
    entries = contents.entries

    def text(key: bytes) -> str | None:
        value_type, value = entries.get(key, (STRING, None))
        if value_type != STRING or (isinstance(value, bytes) and len(value) > _LONGEST_TEXT):
            raise ValueError(f"must have text of at most {_LONGEST_TEXT} bytes as {key.decode()}")
        return value.decode(errors="replace") if isinstance(value, bytes) else None

    is_lora = text(b"adapter.type") == "lora" and b"adapter.alora.invocation_tokens" not in entries
    if not (is_lora and text(b"general.type") == "adapter" and text(b"general.architecture")):
        raise ValueError("is not a plain LoRA adapter")
    if entries.get(b"adapter.lora.alpha", (FLOAT,))[0] != FLOAT:
        raise ValueError("must have a 32-bit float as adapter.lora.alpha")
    matrices = [tensor for tensor in contents.tensors if re.search(rb"\.lora_[ab]$", tensor.name)]
    if not matrices or any(
        len(each.shape) > 2 or 0 in each.shape or each.type not in _TENSOR_TYPES for each in matrices
    ):
        raise ValueError("must hold matrices of F32, F16, BF16, Q8_0 or Q4_0")
    return AdapterHeader(
        text(b"general.base_model.0.name"),
        text(b"llmuxd.adapter.model") or None,
        text(b"llmuxd.adapter.system"),
        _tools(text(b"llmuxd.adapter.tools") or "[]") or None,
        len(matrices),
    )


def _tools(source: str) -> list[dict[str, Any]]:
    try:
        tools = json.loads(source)
    except ValueError, RecursionError:
        tools = None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("must have a JSON list of tools as llmuxd.adapter.tools")
    return tools
