"""A GGUF model as a PyTorch module that computes what the engine does, on the very weights that it serves.

An adapter trained on these also learns around their quantisation. Modules keep the names and the layout of
the file's tensors, so an adapter's weights need no conversion.
"""

import math
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from torch.nn import functional

from llmuxd.daemon.storage.model_file import shards
from llmuxd.tools.ctl.exit_codes import bad_input

ARCHITECTURES = ("llama", "granite")
PROJECTIONS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


class Weights:
    """Making one checks the architecture, and reads no tensor."""

    def __init__(self, path: Path) -> None:
        self._path = path
        readers = [gguf.GGUFReader(shard) for shard in shards(path)]
        self._fields = readers[0].fields
        self._unread = {tensor.name: tensor for reader in readers for tensor in reader.tensors}
        self.architecture: str = self.field("general.architecture")
        if self.architecture not in ARCHITECTURES:
            raise self._refusal(
                f"its architecture is {self.architecture!r}, and only {' and '.join(ARCHITECTURES)} are known"
            )
        if self.setting("expert_count"):
            raise self._refusal("it is a mixture of experts")
        if self.setting("rope.scaling.type", "none") != "none":
            raise self._refusal(f"its RoPE scaling is {self.setting('rope.scaling.type')!r}")
        if self.architecture == "granite" and not self.setting("rope.scaling.finetuned", True):
            raise self._refusal("it has no RoPE")

    def field(self, key: str, default: Any = None) -> Any:
        return self._fields[key].contents() if key in self._fields else default

    def setting(self, key: str, default: Any = None) -> Any:
        return self.field(f"{self.architecture}.{key}", default)

    def take(self, name: str, dtype: torch.dtype = torch.float32) -> nn.Parameter | None:
        if (tensor := self._unread.pop(name, None)) is None:
            return None
        try:
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
        except NotImplementedError:
            raise self._refusal(f"its {tensor.tensor_type.name} weights cannot be dequantised") from None
        return nn.Parameter(torch.tensor(values, dtype=dtype), requires_grad=False)

    def linear(self, name: str, dtype: torch.dtype) -> nn.Linear | None:
        if (weight := self.take(f"{name}.weight", dtype)) is None:
            return None
        layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
        layer.weight = weight
        layer.register_parameter("bias", self.take(f"{name}.bias", dtype))
        return layer

    def norm(self, name: str) -> nn.RMSNorm:
        layer = nn.RMSNorm(self.setting("embedding_length"), self.setting("attention.layer_norm_rms_epsilon"))
        layer.register_parameter("weight", self.take(f"{name}.weight"))
        return layer

    def require_all_taken(self) -> None:
        if self._unread:
            raise self._refusal(f"it has an unknown tensor, {min(self._unread)}")

    def _refusal(self, reason: str) -> Exception:
        return bad_input(f"cannot tune {self._path.stem}: {reason}")


class _Block(nn.ModuleDict):
    def __init__(self, weights: Weights, index: int, head_size: int, dtype: torch.dtype) -> None:
        super().__init__()
        for name in ("attn_norm", "ffn_norm"):
            self.add_module(name, weights.norm(f"blk.{index}.{name}"))
        for name in PROJECTIONS:
            self.add_module(name, weights.linear(f"blk.{index}.{name}", dtype))
        self._head_size = head_size
        self._attention_scale = weights.setting("attention.scale") or 1 / math.sqrt(head_size)
        self._residual_scale = weights.setting("residual_scale") or 1.0

    def forward(self, state: Tensor, turns: Tensor, visible: Tensor) -> Tensor:
        normed = self["attn_norm"](state)
        queries, keys, values = (
            self[name](normed).unflatten(1, (-1, self._head_size)) for name in PROJECTIONS[:3]
        )
        by_head = [part.transpose(0, 1)[None] for part in (_turn(queries, turns), _turn(keys, turns), values)]
        attended = functional.scaled_dot_product_attention(
            by_head[0], by_head[1], by_head[2], visible, scale=self._attention_scale, enable_gqa=True
        )
        state = state.add(
            self["attn_output"](attended[0].transpose(0, 1).flatten(1)), alpha=self._residual_scale
        )
        normed = self["ffn_norm"](state)
        hidden = functional.silu(self["ffn_gate"](normed)) * self["ffn_up"](normed)
        return state.add(self["ffn_down"](hidden), alpha=self._residual_scale)


def _turn(heads: Tensor, turns: Tensor) -> Tensor:
    """RoPE. The engine pairs neighbouring rows, which is how complex numbers are stored."""
    pairs = torch.view_as_complex(torch.unflatten(heads.float(), 2, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(2).type_as(heads)


class Decoder(nn.Module):
    frequencies: Tensor

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        super().__init__()
        width, heads = weights.setting("embedding_length"), weights.setting("attention.head_count")
        head_size = weights.setting("attention.key_length", width // heads)
        frequencies = weights.setting("rope.freq_base", 10000.0) ** (
            -torch.arange(0, head_size, 2) / head_size
        )
        divisors = weights.take("rope_freqs.weight")
        self.register_buffer("frequencies", frequencies if divisors is None else frequencies / divisors)
        embedding = weights.linear("token_embd", dtype)
        assert embedding is not None  # the engine has loaded this file
        self.token_embd = embedding
        self.blk = nn.ModuleList(
            _Block(weights, index, head_size, dtype) for index in range(weights.setting("block_count"))
        )
        self.output_norm = weights.norm("output_norm")
        self.output = weights.linear("output", dtype) or embedding
        self._embedding_scale = weights.setting("embedding_scale") or 1.0
        self._logit_divisor = weights.setting("logit_scale") or 1.0
        weights.require_all_taken()

    def forward(self, tokens: Tensor, positions: Tensor, visible: Tensor, wanted: Tensor) -> Tensor:
        """The logits after the `wanted` tokens. `visible[i, j]` says whether token i attends to token j."""
        angles = positions[:, None, None] * self.frequencies
        turns = torch.polar(torch.ones_like(angles), angles)
        state = self.token_embd.weight[tokens].float() * self._embedding_scale
        for block in self.blk:
            state = block(state, turns, visible)
        logits: Tensor = self.output(self.output_norm(state[wanted]) / self._logit_divisor)
        return logits
