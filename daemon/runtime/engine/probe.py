"""Measures a model through throwaway contexts, before the real one is allocated."""

import ctypes
import re
from dataclasses import dataclass, replace
from pathlib import Path

from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.runtime.engine.binding import ggml_function, llama, size_lines
from llmuxd.daemon.runtime.engine.context import Context, ContextShape
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.step import Feed, Step
from llmuxd.protocol.limits import MIB

_FEW_CELLS, _MANY_CELLS = 256, 32_768


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    repack_bytes: int  # the most that repacking adds, by keeping a second copy of tied embeddings
    token_bytes: int  # KV for one token
    state_bytes: int  # recurrent state, for all sequences
    compute_bytes: int
    compute_token_bytes: int
    output_bytes: int


def dry_run_model(path: Path) -> Model:
    size_lines.clear()
    return Model(path, dry_run=True)


def measure_footprint(model: Model, shape: ContextShape) -> Footprint:
    """What the engine would allocate for a model from `dry_run_model`. Only its log tells."""
    is_repacked = any("REPACK" in line for line in size_lines)
    small, large = (_context_log(model, replace(shape, cells=cells)) for cells in (_FEW_CELLS, _MANY_CELLS))
    least_compute, most_compute = (_total(log, "compute buffer size") for log in (small, large))
    embedding_bytes = model.vocab_size * model.embedding_size * 17 // 16  # at Q8_0, the widest repacked type
    return Footprint(
        weight_bytes=model.weight_bytes,
        repack_bytes=embedding_bytes if is_repacked else 0,
        token_bytes=_total(large, "llama_kv_cache: size") // _MANY_CELLS,
        state_bytes=_total(large, "llama_memory_recurrent: size"),
        compute_bytes=least_compute,
        compute_token_bytes=(most_compute - least_compute) // (_MANY_CELLS - _FEW_CELLS),
        output_bytes=_total(large, "output buffer size"),
    )


def _context_log(model: Model, shape: ContextShape) -> str:
    size_lines.clear()
    Context(model, shape).close()
    return "".join(size_lines)


def _total(log: str, label: str) -> int:
    # Each figure is rounded to 0.01 MiB.
    return int(sum(float(size) + 0.005 for size in re.findall(label + r" = +([\d.]+) MiB", log)) * MIB)


def kv_addresses(model: Model, shape: ContextShape) -> dict[str, int]:
    """Where the engine puts its KV tensors, read from the graph of one token."""
    name_of = ggml_function("ggml_get_name", ctypes.c_char_p, ctypes.c_void_p)
    data_of = ggml_function("ggml_get_data", ctypes.c_void_p, ctypes.c_void_p)
    addresses: dict[str, int] = {}

    def on_node(tensor: int, _ask: bool, _data: object) -> bool:
        if match := re.fullmatch(rb"(cache_\w+) \((view|reshaped)\)", name_of(tensor)):
            name, address = match[1].decode(), data_of(tensor)
            # A view may start partway into its tensor.
            addresses[name] = min(address, addresses.get(name, address))
        return False

    callback = llama.ggml_backend_sched_eval_callback(on_node)
    context = Context(model, replace(shape, cells=_FEW_CELLS, sequences=2, threads=1), callback)
    context.run(Step([], [Feed(0, 0, make_tokens([0]), make_tokens(), None)], threads=1))
    context.close()
    return addresses
