"""Turns a publisher's Llama or dense Granite weights into an unquantised GGUF file, without PyTorch."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llmuxd.tools.pull.catalog import Recipe
from llmuxd.tools.pull.safetensors import Bfloat16, Safetensors

_ARCHITECTURES = {"llama": "llama", "granitemoehybrid": "granite"}
_TENSOR_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_output",
    "gate_proj": "ffn_gate",
    "up_proj": "ffn_up",
    "down_proj": "ffn_down",
    "output_linear": "ffn_down",
}


def convert(recipe: Recipe, source: Path, target: Path, progress: Callable[[int, int], None]) -> None:
    """Calls `progress` with the tensors done and their total."""
    config = json.loads((source / "config.json").read_bytes())
    writer = gguf.GGUFWriter(target, _ARCHITECTURES[config["model_type"]])
    writer.add_name(recipe.title)
    _add_shape(writer, config)
    _add_tokenizer(writer, source, config, recipe.pre_tokenizer)

    weights = Safetensors(source / "model.safetensors")
    # Two passes, since the header lists every tensor and only one should be in memory.
    total = 0
    for name, tensor in _tensors(weights, config):
        total += 1
        kind = gguf.GGMLQuantizationType.BF16 if tensor.ndim > 1 else None
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (_, tensor) in enumerate(_tensors(weights, config), 1):
        writer.write_tensor_data(tensor)
        progress(done, total)
    writer.close()


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("shared_intermediate_size", config["intermediate_size"]))
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    if writer.arch == "granite":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])


def _add_tokenizer(writer: gguf.GGUFWriter, source: Path, config: dict[str, Any], pre_tokenizer: str) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_bytes())
    tokens = [f"[PAD{number}]" for number in range(config["vocab_size"])]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, number in tokenizer["model"]["vocab"].items():
        tokens[number], kinds[number] = text, gguf.TokenType.NORMAL
    for added in tokenizer["added_tokens"]:
        text = added["content"]
        # Control tokens are never printed, so markup such as <tool_call> must stay user-defined.
        is_control = added["special"] or (text.startswith("<|") and text.endswith("|>"))
        tokens[added["id"]] = text
        kinds[added["id"]] = gguf.TokenType.CONTROL if is_control else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    special = gguf.SpecialVocab(source, load_merges=True)  # merges, special ids and the chat template
    special.add_special_token.pop("bos", None)
    special.add_to_gguf(writer, quiet=True)


def _tensors(weights: Safetensors, config: dict[str, Any]) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
    rotated_heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name in weights.names():
        parts = name.split(".")  # model.layers.7.self_attn.q_proj.weight
        prefix, role = f"blk.{parts[2]}." if parts[1] == "layers" else "", parts[-2]
        tensor = weights.map(name)
        if role == "input_linear":
            gate, up = np.split(tensor, 2)
            yield f"{prefix}ffn_gate.weight", gate
            yield f"{prefix}ffn_up.weight", up
            continue
        engine_name = f"{prefix}{_TENSOR_NAMES[role]}.weight"
        if role in rotated_heads:
            yield engine_name, _interleave_halves(tensor, rotated_heads[role])
        elif tensor.ndim == 1:
            yield engine_name, (tensor.astype(np.uint32) << 16).view(np.float32)
        else:
            yield engine_name, tensor


def _interleave_halves(tensor: Bfloat16, heads: int) -> Bfloat16:
    """The publisher's RoPE pairs row i of a head with row i + half; the engine's pairs neighbours."""
    return tensor.reshape(heads, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
