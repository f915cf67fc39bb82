"""What a BERT model computes, and its tensors in the engine's terms."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.architecture import MAX_LAYERS, MAX_VOCABULARY
from llmuxd.tools.pull.folder import USE_UPSTREAM, Folder, count, positive
from llmuxd.tools.pull.safetensors import Array, StoredTensor, to_float32
from llmuxd.tools.pull.sentence_modules import SentenceModules
from llmuxd.tools.pull.tensors import require_shapes

# What transformers assumes where a file is silent.
_DEFAULTS: dict[str, Any] = {
    "hidden_act": "gelu",
    "position_embedding_type": "absolute",
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "layer_norm_eps": 1e-12,
}
_UNUSED = ("pooler.", "cls.")  # the heads that it was first trained with


@dataclass(frozen=True)
class Bert:
    layers: int
    positions: int
    context: int  # the longest text that it was trained to embed, which may be fewer than its positions
    width: int
    feed_forward: int
    heads: int
    vocab_size: int
    token_types: int
    norm_epsilon: float
    pooling: gguf.PoolingType

    @property
    def layer_parameters(self) -> int:
        return self.layers * self.width * (4 * self.width + 2 * self.feed_forward)

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_layer_norm_eps(self.norm_epsilon)
        writer.add_causal_attention(False)
        writer.add_pooling_type(self.pooling)
        writer.add_token_type_count(self.token_types)

    def converted(self, stored: dict[str, StoredTensor], tokens: int) -> Iterator[tuple[str, Array]]:
        """The embedding may have more rows than there are `tokens`."""
        stored = {name.removeprefix("bert."): tensor for name, tensor in stored.items()}
        stored = {name: tensor for name, tensor in stored.items() if not name.startswith(_UNUSED)}
        expected = list(self._tensors())
        require_shapes(stored, {name: shape for name, _, shape in expected})
        kept_rows = {"token_embd.weight": tokens, "position_embd.weight": self.context}
        for name, engine_name, _ in expected:
            array = stored[name].map()[: kept_rows.get(engine_name)]
            # The engine adds these to 32-bit values, and quantises none of them.
            is_added = array.ndim == 1 or engine_name in ("position_embd.weight", "token_types.weight")
            yield engine_name, to_float32(array) if is_added else array

    def _tensors(self) -> Iterator[tuple[str, str, tuple[int, ...]]]:
        """Each one's stored name, engine's name and shape."""
        width, hidden = self.width, self.feed_forward
        yield "embeddings.word_embeddings.weight", "token_embd.weight", (self.vocab_size, width)
        yield "embeddings.position_embeddings.weight", "position_embd.weight", (self.positions, width)
        yield "embeddings.token_type_embeddings.weight", "token_types.weight", (self.token_types, width)
        in_a_layer = [
            ("attention.self.query", "attn_q", (width, width)),
            ("attention.self.key", "attn_k", (width, width)),
            ("attention.self.value", "attn_v", (width, width)),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (hidden, width)),
            ("output.dense", "ffn_down", (width, hidden)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ]
        in_layers = [
            (f"encoder.layer.{layer}.{name}", f"blk.{layer}.{engine_name}", shape)
            for layer in range(self.layers)
            for name, engine_name, shape in in_a_layer
        ]
        for name, engine_name, shape in [("embeddings.LayerNorm", "token_embd_norm", (width,)), *in_layers]:
            yield f"{name}.weight", f"{engine_name}.weight", shape
            yield f"{name}.bias", f"{engine_name}.bias", shape[:1]


def read_bert(folder: Folder, modules: SentenceModules) -> Bert:
    with folder.interpreting("config.json"):
        config = _DEFAULTS | folder.settings("config.json")
        if obstacle := _obstacle(config):
            raise bad_input(f"cannot convert {folder.title}: {obstacle}. {USE_UPSTREAM}")
        positions = count(config, "max_position_embeddings")
        width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
        if width % heads:
            raise ValueError(f"its {heads} heads do not divide its hidden_size, {width}")
        return Bert(
            layers=count(config, "num_hidden_layers", most=MAX_LAYERS),
            positions=positions,
            context=min(modules.max_tokens or positions, positions),
            width=width,
            feed_forward=count(config, "intermediate_size"),
            heads=heads,
            vocab_size=count(config, "vocab_size", most=MAX_VOCABULARY),
            token_types=count(config, "type_vocab_size"),
            norm_epsilon=positive(config, "layer_norm_eps"),
            pooling=modules.pooling,
        )


def _obstacle(config: dict[str, Any]) -> str | None:
    if config["model_type"] != "bert":
        return f"its architecture is {config['model_type']!r}, and only 'bert' is known for embeddings"
    if "AutoModel" in config.get("auto_map", {}):
        return "it runs code of its own (auto_map)"
    if config.get("is_decoder"):
        return "it is a decoder (is_decoder)"
    if config["hidden_act"] not in ("gelu", "gelu_new", "gelu_pytorch_tanh"):
        return f"its hidden_act is {config['hidden_act']!r}, not 'gelu'"
    if config["position_embedding_type"] != "absolute":
        return "its position_embedding_type is not 'absolute'"
    return None
