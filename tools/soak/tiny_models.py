"""Random-weight GGUF models of a few hundred KiB that the real engine runs, for tests and soak runs.

A greedy reply is printable ASCII that never ends by itself, and depends on the whole of its context.
Other bytes and the special tokens have middling logits: a high temperature or a grammar reaches them.
"""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

ARCHITECTURES = ("llama", "gemma3", "lfm2", "mamba")
SLIDING_WINDOW = 32

CHATML = r"""
{%- set has_system = messages and messages[0].role == 'system' %}
{%- if has_system or tools %}
    {{- '<|im_start|>system\n' + (messages[0].content if has_system else '') }}
    {%- if tools %}
        {{- '\n\n<tools>\n' }}
        {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
        {{- '</tools>\nCall one as <tool_call>\n{"name": ..., "arguments": ...}\n</tool_call>' }}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if message.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' + message.content + '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
    {%- else %}
        {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
        {%- for call in message.tool_calls or [] %}
            {%- set function = call.function or call %}
            {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
            {{- '<tool_call>\n{"name": "' + function.name + '", "arguments": ' }}
            {{- function.arguments if function.arguments is string else function.arguments | tojson }}
            {{- '}\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif -%}
""".strip()

_CONTROL = ["<unk>", "<s>", "<|im_start|>", "<|im_end|>"]
_USER_DEFINED = ["<tool_call>", "</tool_call>"]
_MERGES = [("t", "h"), ("th", "e"), ("i", "n"), ("e", "r"), ("a", "n"), ("o", "n"), (" ", "the"), (" ", "a")]
_PRINTABLE = [chr(code) for code in range(0x20, 0x7F)]

_LAYERS = 2
_WIDTH = 64
_HEADS = 2
_KV_HEADS = 1
_HEAD = _WIDTH // _HEADS
_HIDDEN = 2 * _WIDTH
_CONVOLUTION = 4
_STATE = 16
_STEP_RANK = 4
# Attention averages many values into something small; this makes it outweigh the latest token.
_CONTEXT_GAIN = 6.0
_LOGIT_GAIN = 6.0


def write_tiny_model(
    path: Path | str,
    architecture: str,
    seed: int = 0,
    chat_template: str | None = CHATML,
    add_bos: bool = False,
    context: int = 8192,
) -> None:
    """Like the real one, "gemma3" has a SentencePiece vocabulary and always wants BOS."""
    if architecture not in ARCHITECTURES:
        raise ValueError(f"architecture must be one of {', '.join(ARCHITECTURES)}, not {architecture!r}")
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(f"tiny-{architecture}")
    writer.add_context_length(context)
    _add_shape(writer)
    is_spoken = _add_vocabulary(writer, sentencepiece=architecture == "gemma3")
    writer.add_add_bos_token(add_bos or architecture == "gemma3")
    if chat_template is not None:
        writer.add_chat_template(chat_template)
    _Weights(writer, seed).add_all(is_spoken)
    _write(writer)


def write_tiny_adapter(
    path: Path | str,
    seed: int = 0,
    rank: int = 4,
    width: int = _WIDTH,
    gain: float = 1.0,
    metadata: dict[str, str] | None = None,
) -> None:
    """For the tiny "llama", whose replies it changes. With another `width`, it suits no tiny model."""
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in {"general.type": "adapter", "adapter.type": "lora", **(metadata or {})}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.STRING)
    writer.add_float32("adapter.lora.alpha", rank)
    random = np.random.default_rng(seed)
    for layer in range(_LAYERS):
        for name, rows in (("attn_v", _KV_HEADS * _HEAD), ("ffn_up", _HIDDEN)):
            for half, shape in (("a", (rank, width)), ("b", (rows, rank))):
                values = random.standard_normal(shape) * gain / math.sqrt(shape[1])
                writer.add_tensor(f"blk.{layer}.{name}.weight.lora_{half}", values.astype(np.float32))
    _write(writer)


def _write(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_shape(writer: gguf.GGUFWriter) -> None:
    writer.add_block_count(_LAYERS)
    writer.add_embedding_length(_WIDTH)
    writer.add_layer_norm_rms_eps(1e-5)
    if writer.arch == "mamba":
        writer.add_feed_forward_length(0)
        writer.add_head_count(0)
        writer.add_ssm_conv_kernel(_CONVOLUTION)
        writer.add_ssm_inner_size(_HIDDEN)
        writer.add_ssm_state_size(_STATE)
        writer.add_ssm_time_step_rank(_STEP_RANK)
        return
    writer.add_feed_forward_length(_HIDDEN)
    writer.add_head_count(_HEADS)
    if writer.arch == "lfm2":
        writer.add_head_count_kv([0, _KV_HEADS])  # a layer without KV heads is a convolution
        writer.add_shortconv_l_cache(_CONVOLUTION)
    else:
        writer.add_head_count_kv(_KV_HEADS)
    if writer.arch == "gemma3":
        writer.add_sliding_window(SLIDING_WINDOW)
        writer.add_sliding_window_pattern(2)  # the first layer slides and the second sees everything


def _add_vocabulary(writer: gguf.GGUFWriter, sentencepiece: bool) -> list[bool]:
    """Returns, for each token, whether it is printable text."""
    kind = gguf.TokenType
    entries = [(text, kind.CONTROL, False) for text in _CONTROL]
    entries += [(text, kind.USER_DEFINED, False) for text in _USER_DEFINED]
    words = ["".join(pair) for pair in _MERGES]
    if sentencepiece:
        entries += [(f"<0x{byte:02X}>", kind.BYTE, False) for byte in range(256)]
        entries += [(text.replace(" ", "▁"), kind.NORMAL, True) for text in _PRINTABLE + words]
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(rank) for rank in range(len(entries))])
        writer.add_add_space_prefix(False)
    else:
        spelling = bytes_to_unicode()
        space = spelling[ord(" ")]
        entries += [(spelling[byte], kind.NORMAL, chr(byte) in _PRINTABLE) for byte in range(256)]
        entries += [(text.replace(" ", space), kind.NORMAL, True) for text in words]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_merges([f"{left.replace(' ', space)} {right}" for left, right in _MERGES])
    tokens, kinds, is_spoken = zip(*entries, strict=True)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_unk_token_id(tokens.index("<unk>"))
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    return list(is_spoken)


class _Weights:
    def __init__(self, writer: gguf.GGUFWriter, seed: int) -> None:
        self._writer = writer
        self._random = np.random.default_rng(seed)
        self._prefix = ""

    def add_all(self, is_spoken: list[bool]) -> None:
        architecture = self._writer.arch
        # Gemma multiplies its embeddings by the root of their width.
        gain = 1.0 if architecture == "gemma3" else math.sqrt(_WIDTH)
        self._matrix("token_embd", len(is_spoken), _WIDTH, gain)
        self._norm("token_embd_norm" if architecture == "lfm2" else "output_norm")
        self._matrix("output", len(is_spoken), _WIDTH, _LOGIT_GAIN * np.array(is_spoken)[:, None])
        for layer in range(_LAYERS):
            self._prefix = f"blk.{layer}."
            self._norm("attn_norm")
            if architecture == "mamba":
                self._state_space()
                continue
            if architecture == "lfm2" and layer == 0:
                self._convolution()
            else:
                self._attention()
            self._feed_forward()

    def _attention(self) -> None:
        self._matrix("attn_q", _WIDTH, _WIDTH, 2.0)
        self._matrix("attn_k", _KV_HEADS * _HEAD, _WIDTH)
        self._matrix("attn_v", _KV_HEADS * _HEAD, _WIDTH)
        self._matrix("attn_output", _WIDTH, _WIDTH, _CONTEXT_GAIN)
        if self._writer.arch != "llama":
            self._norm("attn_q_norm", _HEAD, 3.0)
            self._norm("attn_k_norm", _HEAD)
        if self._writer.arch == "gemma3":
            self._norm("post_attention_norm")
            self._norm("post_ffw_norm")

    def _feed_forward(self) -> None:
        self._norm("ffn_norm")
        self._matrix("ffn_gate", _HIDDEN, _WIDTH)
        self._matrix("ffn_up", _HIDDEN, _WIDTH)
        self._matrix("ffn_down", _WIDTH, _HIDDEN)

    def _convolution(self) -> None:
        self._matrix("shortconv.conv", _WIDTH, _CONVOLUTION)
        self._matrix("shortconv.in_proj", 3 * _WIDTH, _WIDTH)
        self._matrix("shortconv.out_proj", _WIDTH, _WIDTH)

    def _state_space(self) -> None:
        self._matrix("ssm_in", 2 * _HIDDEN, _WIDTH)
        self._matrix("ssm_conv1d", _HIDDEN, _CONVOLUTION)
        self._matrix("ssm_x", _STEP_RANK + 2 * _STATE, _HIDDEN)
        self._matrix("ssm_dt", _HIDDEN, _STEP_RANK)
        self._matrix("ssm_out", _WIDTH, _HIDDEN)
        self._add("ssm_conv1d.bias", np.zeros(_HIDDEN))
        self._add("ssm_dt.bias", np.zeros(_HIDDEN))
        self._add("ssm_d", np.ones(_HIDDEN))
        # States fade over anything from one token to thousands.
        self._add("ssm_a", -(10 ** self._random.uniform(-3.5, 0, (_HIDDEN, _STATE))))

    def _matrix(self, name: str, rows: int, columns: int, gain: Any = 1.0) -> None:
        self._add(f"{name}.weight", self._random.standard_normal((rows, columns)) * gain / math.sqrt(columns))

    def _norm(self, name: str, size: int = _WIDTH, gain: float = 1.0) -> None:
        self._add(f"{name}.weight", np.full(size, gain))

    def _add(self, name: str, values: np.ndarray[Any, Any]) -> None:
        self._writer.add_tensor(self._prefix + name, values.astype(np.float32))
