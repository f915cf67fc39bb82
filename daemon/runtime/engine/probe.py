"""Measures a model through throwaway contexts, before the real one is allocated."""

import re
from dataclasses import dataclass, replace

from llmuxd.daemon.runtime.engine.binding import engine_log
from llmuxd.daemon.runtime.engine.context import ContextShape
from llmuxd.daemon.runtime.engine.encoder import open_context
from llmuxd.daemon.runtime.engine.model import Model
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


def measure_footprint(model: Model, shape: ContextShape) -> Footprint:
    """What the engine would allocate for a model that was just loaded as a dry run. Only its log tells."""
    is_repacked = any("REPACK" in line for line in engine_log.sizes)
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
    engine_log.sizes.clear()
    open_context(model, shape).close()
    return "".join(engine_log.sizes)


def _total(log: str, label: str) -> int:
    # Each figure is rounded to 0.01 MiB.
    return int(sum(float(size) + 0.005 for size in re.findall(label + r" = +([\d.]+) MiB", log)) * MIB)
