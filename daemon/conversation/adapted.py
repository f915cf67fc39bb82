"""What a request that names an adapter may leave to it: the model, the system prompt and the tools."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.conversation.operation import Params
from llmuxd.daemon.decoding.structured.tool_calls import normalise_tools
from llmuxd.daemon.runtime.adapters import Adapter
from llmuxd.daemon.storage.catalog import Catalog
from llmuxd.daemon.storage.history import Preamble
from llmuxd.daemon.storage.transcripts import Settings
from llmuxd.protocol.errors import LlmuxdError


def tuned_model(adapter: Adapter, catalog: Catalog) -> str | None:
    """The name of the model that it was tuned for, if that is served."""
    file = catalog.find(adapter.model) if adapter.model else None
    return file.name if file else None


def tuned_tools(adapter: Adapter) -> list[dict[str, Any]]:
    try:
        return normalise_tools(adapter.tools or [])
    except LlmuxdError as error:
        raise invalid("adapter", f"{adapter.name} has tools that cannot be used: {error.message}") from None


def left_to_adapter(params: Params, settings: Settings, stored: Preamble) -> list[str]:
    """The parts of a session's preamble that its app has given neither now nor before."""
    if settings.adapter:
        parts = settings.from_adapter or []
    else:
        parts = [part for part in ("system", "tools") if getattr(stored, part) is None]
    return [part for part in parts if part not in params]


def with_tuned(preamble: Preamble, adapter: Adapter | None, parts: Iterable[str]) -> Preamble:
    if adapter is None:
        return preamble
    tuned = Preamble(adapter.system or None, tuned_tools(adapter) or None)
    return replace(preamble, **{part: getattr(tuned, part) for part in parts})
