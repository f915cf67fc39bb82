"""What config.json says that a model computes. What the engine would compute differently is refused."""

import math
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import USE_UPSTREAM, Folder, count, positive
from llmuxd.tools.pull.safetensors import Array

_ENGINE_NAMES = {"llama": "llama", "granite": "granite", "granitemoehybrid": "granite"}
_GRANITE_SCALES = {
    "attention_multiplier": gguf.Keys.Attention.SCALE,
    "embedding_multiplier": gguf.Keys.LLM.EMBEDDING_SCALE,
    "residual_multiplier": gguf.Keys.LLM.RESIDUAL_SCALE,
    "logits_scaling": gguf.Keys.LLM.LOGIT_SCALE,
}
# What transformers assumes where a file is silent.
_DEFAULTS: dict[str, Any] = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "shared_intermediate_size": 1024,
    **dict.fromkeys(_GRANITE_SCALES, 1.0),
}
MAX_LAYERS = 512  # the engine's
MAX_VOCABULARY = 2**20


@dataclass(frozen=True)
class Architecture:
    engine_name: str
    layers: int
    context: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    norm_epsilon: float
    rope_base: float
    rope_divisors: Array | None  # one for each of RoPE's frequencies
    scales: dict[str, float]  # by the engine's key
    is_tied: bool
    has_fused_mlp: bool
    has_attention_bias: bool
    has_mlp_bias: bool

    @property
    def layer_parameters(self) -> int:
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.feed_forward)

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.layers)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        if self.heads * self.head_size != self.width:
            writer.add_key_length(self.head_size)
            writer.add_value_length(self.head_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)
        writer.add_layer_norm_rms_eps(self.norm_epsilon)
        for key, scale in self.scales.items():
            writer.add_float32(key.format(arch=self.engine_name), scale)


def read_architecture(folder: Folder) -> Architecture:
    with folder.interpreting("config.json"):
        config = _DEFAULTS | folder.settings("config.json")
        # transformers 5 gathers in one object what 4 spreads over the file.
        rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
        if obstacle := _obstacle(config, rope):
            raise bad_input(f"cannot convert {folder.title}: {obstacle}. {USE_UPSTREAM}")
        return _interpret(config, rope)


def _obstacle(config: dict[str, Any], rope: dict[str, Any]) -> str | None:
    kind = config["model_type"]
    if kind not in _ENGINE_NAMES:
        return f"its architecture is {kind!r}, and only {', '.join(_ENGINE_NAMES)} are known"
    if "quantization_config" in config:
        return "its weights are already quantised, and the converter needs them as 16 or 32-bit floats"
    if "AutoModelForCausalLM" in config.get("auto_map", {}):
        return "it runs code of its own (auto_map)"
    if others := [name for name in config.get("architectures", []) if not name.endswith("ForCausalLM")]:
        return f"it is a {others[0]}, not a causal language model"
    if config["hidden_act"] not in ("silu", "swish"):
        return f"its hidden_act is {config['hidden_act']!r}, not 'silu'"
    if _rope_type(rope) not in ("default", "linear", "llama3"):
        return f"its RoPE scaling is {_rope_type(rope)!r}, and only linear and llama3 are known"
    if rope["partial_rotary_factor"] != 1:
        return "it has a partial_rotary_factor"
    if kind == "granitemoehybrid":
        if not set(config.get("layer_types", ["mamba"])) <= {"attention", "full_attention"}:
            return "it has Mamba layers, and only dense Granite is known"
        if config["num_local_experts"]:
            return "it is a mixture of experts, and only dense Granite is known"
        if config.get("position_embedding_type") != "rope":
            return "its position_embedding_type is not 'rope'"
    return None


def _interpret(config: dict[str, Any], rope: dict[str, Any]) -> Architecture:
    engine_name, is_hybrid = _ENGINE_NAMES[config["model_type"]], config["model_type"] == "granitemoehybrid"
    width, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads, head_size = (
        count(config, "num_key_value_heads", heads),
        count(config, "head_dim", width // heads, 4096),
    )
    if heads % kv_heads or head_size % 2:
        raise ValueError(f"it has {heads} heads of size {head_size} and {kv_heads} for keys and values")
    scales = _GRANITE_SCALES if engine_name == "granite" else {}
    return Architecture(
        engine_name=engine_name,
        layers=count(config, "num_hidden_layers", most=MAX_LAYERS),
        context=count(config, "max_position_embeddings"),
        width=width,
        feed_forward=count(config, "shared_intermediate_size" if is_hybrid else "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocab_size=count(config, "vocab_size", most=MAX_VOCABULARY),
        norm_epsilon=positive(config, "rms_norm_eps"),
        rope_base=positive(rope, "rope_theta"),
        rope_divisors=_rope_divisors(rope, head_size),
        scales={engine_key: positive(config, key) for key, engine_key in scales.items()},
        is_tied=bool(config.get("tie_word_embeddings")),
        has_fused_mlp=is_hybrid,
        has_attention_bias=bool(config.get("attention_bias")),
        has_mlp_bias=bool(config.get("mlp_bias")) and not is_hybrid,
    )


def _rope_type(rope: dict[str, Any]) -> str:
    return str(rope.get("rope_type") or rope.get("type") or "default")


def _rope_divisors(rope: dict[str, Any], head_size: int) -> Array | None:
    if _rope_type(rope) == "default":
        return None
    factor = positive(rope, "factor")
    if _rope_type(rope) == "linear":
        return np.full(head_size // 2, factor, np.float32)
    # Llama 3 slows the waves that turned little in the trained context, spares fast ones, and blends between.
    frequencies = positive(rope, "rope_theta") ** (-np.arange(0, head_size, 2) / head_size)
    turns = positive(rope, "original_max_position_embeddings") * frequencies / (2 * math.pi)
    spared = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(1 / (spared + (1 - spared) / factor), np.float32)
