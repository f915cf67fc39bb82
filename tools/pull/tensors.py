"""Checks a checkpoint's tensors against its architecture, and names and lays them out as the engine does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.architecture import Architecture
from llmuxd.tools.pull.safetensors import Array, StoredTensor, to_float32

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_COMPARED_ROWS = 1024


@dataclass(frozen=True)
class Expected:
    name: str
    shape: tuple[int, ...]
    engine_names: tuple[str, ...]  # several share its rows equally
    rotated_heads: int = 0

    def lay_out(self, array: Array) -> Iterator[tuple[str, Array]]:
        """Orders and divides the rows as the engine wants them."""
        if self.rotated_heads:
            array = _interleave_halves(array, self.rotated_heads)
        return zip(self.engine_names, np.split(array, len(self.engine_names)), strict=True)


class Tensors:
    def __init__(self, architecture: Architecture, stored: dict[str, StoredTensor]) -> None:
        self._architecture = architecture
        # Older versions of transformers saved these, which follow from the configuration.
        self._stored = {name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}
        if architecture.is_tied and _HEAD in stored and _EMBEDDING not in stored:
            self._stored[_EMBEDDING] = self._stored.pop(_HEAD)
        has_head = _HEAD in self._stored or not architecture.is_tied
        self._expected = {tensor.name: tensor for tensor in expected_tensors(architecture, has_head)}
        require_shapes(self._stored, {name: tensor.shape for name, tensor in self._expected.items()})
        # A copy would only take memory. A head that differs was trained, whatever `is_tied` says.
        if has_head and _are_equal(self._stored[_HEAD].map(), self._stored[_EMBEDDING].map()):
            del self._stored[_HEAD]

    def converted(self, token_rows: Sequence[int]) -> Iterator[tuple[str, Array]]:
        """One at a time. `token_rows` are the rows of the embedding that are kept."""
        if self._architecture.rope_divisors is not None:
            yield "rope_freqs.weight", self._architecture.rope_divisors
        for name, stored in self._stored.items():
            expected, array = self._expected[name], stored.map()
            if name in (_EMBEDDING, _HEAD):
                is_prefix = token_rows[-1] == len(token_rows) - 1
                array = array[: len(token_rows)] if is_prefix else array[list(token_rows)]
            yield from expected.lay_out(to_float32(array) if array.ndim == 1 else array)


def require_shapes(stored: dict[str, StoredTensor], shapes: dict[str, tuple[int, ...]]) -> None:
    if unknown := stored.keys() - shapes.keys():
        hint = ". Merge the adapter with merge_and_unload()" if "lora_" in "".join(unknown) else ""
        raise bad_input(f"the weights have {min(unknown)}, for which config.json has no place{hint}")
    for name, shape in shapes.items():
        if name not in stored:
            raise bad_input(f"the weights lack {name}, which config.json calls for")
        if stored[name].shape != shape:
            raise bad_input(f"{name} has the shape {stored[name].shape}, but config.json calls for {shape}")


def expected_tensors(model: Architecture, has_head: bool) -> Iterator[Expected]:
    yield Expected(_EMBEDDING, (model.vocab_size, model.width), ("token_embd.weight",))
    yield Expected("model.norm.weight", (model.width,), ("output_norm.weight",))
    if has_head:
        yield Expected(_HEAD, (model.vocab_size, model.width), ("output.weight",))
    modules = _layer_modules(model)
    for layer in range(model.layers):
        for module in modules:
            has_bias = {"self_attn": model.has_attention_bias, "mlp": model.has_mlp_bias}
            shapes = {"weight": module.shape}
            if has_bias.get(module.name.partition(".")[0]):
                shapes["bias"] = module.shape[:1]
            for kind, shape in shapes.items():
                names = tuple(f"blk.{layer}.{name}.{kind}" for name in module.engine_names)
                yield Expected(
                    f"model.layers.{layer}.{module.name}.{kind}", shape, names, module.rotated_heads
                )


def _layer_modules(model: Architecture) -> list[Expected]:
    width, hidden = model.width, model.feed_forward
    queries, keys = model.heads * model.head_size, model.kv_heads * model.head_size
    fused_mlp = [
        Expected("shared_mlp.input_linear", (2 * hidden, width), ("ffn_gate", "ffn_up")),
        Expected("shared_mlp.output_linear", (width, hidden), ("ffn_down",)),
    ]
    mlp = [
        Expected("mlp.gate_proj", (hidden, width), ("ffn_gate",)),
        Expected("mlp.up_proj", (hidden, width), ("ffn_up",)),
        Expected("mlp.down_proj", (width, hidden), ("ffn_down",)),
    ]
    return [
        Expected("input_layernorm", (width,), ("attn_norm",)),
        Expected("self_attn.q_proj", (queries, width), ("attn_q",), model.heads),
        Expected("self_attn.k_proj", (keys, width), ("attn_k",), model.kv_heads),
        Expected("self_attn.v_proj", (keys, width), ("attn_v",)),
        Expected("self_attn.o_proj", (width, queries), ("attn_output",)),
        Expected("post_attention_layernorm", (width,), ("ffn_norm",)),
        *(fused_mlp if model.has_fused_mlp else mlp),
    ]


def _are_equal(first: Array, second: Array) -> bool:
    pieces = (slice(start, start + _COMPARED_ROWS) for start in range(0, len(first), _COMPARED_ROWS))
    return all(np.array_equal(to_float32(first[rows]), to_float32(second[rows])) for rows in pieces)


def _interleave_halves(array: Array, heads: int) -> Array:
    """The publisher's RoPE pairs row i of a head with row i + half; the engine's pairs neighbours."""
    return array.reshape(heads, 2, -1, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
