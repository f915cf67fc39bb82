"""Chooses a quantisation, from an estimate of the memory that the daemon would need for the model."""

from typing import NamedTuple

from llmuxd.board.memory import default_budget
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input

# `pull --help` must work without the extra.
lazy from llmuxd.tools.pull.architecture import Architecture
lazy from llmuxd.tools.pull.bert import Bert


class _Bits(NamedTuple):
    """For a weight, on average."""

    layers: float
    output: float
    ragged_layers: float  # K-quants need rows in multiples of 256, and fall back to larger types


QUANTISATIONS = {
    "F16": _Bits(16, 16, 16),
    "Q8_0": _Bits(8.5, 8.5, 8.5),
    "Q6_K": _Bits(6.6, 6.6, 8.1),
    "Q5_K_M": _Bits(5.7, 6.6, 6.1),
    "Q4_K_M": _Bits(4.8, 6.6, 5.5),
    "Q4_0": _Bits(4.5, 6.6, 4.5),
}
_BOARD_BUDGET = 400 * MIB  # of 512 MB
# Fitted to what `llmuxd --check` reports for the models in the catalogue.
_PROGRAM_BYTES = 74 * MIB
_BYTES_PER_VOCABULARY_TOKEN = 380
_USEFUL_POOL_TOKENS = 1024
_ENCODER_PROGRAM_BYTES = 56 * MIB
_ENCODER_BYTES_PER_VOCABULARY_TOKEN = 600


def weight_bytes(model: Architecture | Bert, quantisation: str) -> int:
    bits = QUANTISATIONS[quantisation]
    if model.width % 256:
        bits = bits._replace(layers=bits.ragged_layers, output=max(bits.output, 8.5))
    embedding_bits = bits.output + (0 if isinstance(model, Bert) or model.is_tied else bits.layers)
    return int(model.layer_parameters * bits.layers + model.vocab_size * model.width * embedding_bits) // 8


def least_memory_bytes(model: Architecture | Bert, quantisation: str) -> int:
    if isinstance(model, Bert):
        program_bytes = _ENCODER_PROGRAM_BYTES + _ENCODER_BYTES_PER_VOCABULARY_TOKEN * model.vocab_size
        return program_bytes + weight_bytes(model, quantisation)
    kv_bits = _USEFUL_POOL_TOKENS * 2 * model.layers * model.kv_heads * model.head_size * 8.5
    program_bytes = _PROGRAM_BYTES + _BYTES_PER_VOCABULARY_TOKEN * model.vocab_size
    return program_bytes + weight_bytes(model, quantisation) + int(kv_bits) // 8


def choose_quantisation(model: Architecture | Bert, budget_bytes: int | None) -> str:
    if budget_bytes is None:
        # This is probably a PC converting for a board. Small models lose much at 4 bits: never by default.
        has_room = least_memory_bytes(model, "Q8_0") <= min(_BOARD_BUDGET, default_budget())
        return "Q8_0" if has_room else "Q5_K_M"
    for quantisation in ("Q8_0", "Q5_K_M", "Q4_0"):
        if (needed := least_memory_bytes(model, quantisation)) <= budget_bytes:
            return quantisation
    raise bad_input(
        f"the model does not fit in {budget_bytes // MIB} MiB: "
        f"at {quantisation} it needs about {needed // MIB} MiB"
    )
