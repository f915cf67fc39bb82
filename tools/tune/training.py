"""Trains a LoRA adapter."""

import itertools
import math
from collections.abc import Iterator, Sequence

import peft
import torch
from torch import Tensor
from torch.nn import functional

from llmuxd.tools.ctl.exit_codes import failure
from llmuxd.tools.tune.decoder import PROJECTIONS, Decoder, Weights
from llmuxd.tools.tune.lessons import Lesson
from llmuxd.tools.tune.packing import packs

ALPHA = 32
_LEARNING_RATE = 8e-4
_WARM_UP_SHARE = 0.06
_LESSONS_A_STEP = 4


def choose_hardware() -> tuple[torch.device, torch.dtype]:
    """Where bfloat16 has to be emulated, it is several times slower than float32."""
    if torch.cuda.is_available():
        device, has_bfloat16 = "cuda", torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        device, has_bfloat16 = "cpu", bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return torch.device(device), torch.bfloat16 if has_bfloat16 else torch.float32


class Trainer:
    def __init__(
        self, weights: Weights, rank: int, seed: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        torch.manual_seed(seed)
        self._device, self._dtype = device, dtype
        self._decoder = Decoder(weights, dtype)
        config = peft.LoraConfig(r=rank, lora_alpha=ALPHA, target_modules=list(PROJECTIONS))
        peft.inject_adapter_in_model(config, self._decoder)
        self._decoder.to(device)
        self._parameters = [each for each in self._decoder.parameters() if each.requires_grad]
        for parameter in self._parameters:
            parameter.data = parameter.data.float()  # in bfloat16, small updates would be rounded away

    def train(self, lessons: Sequence[Lesson]) -> Iterator[tuple[int, float]]:
        """Goes through them once, in order. After each step, gives how many it took and their loss."""
        optimiser = torch.optim.AdamW(self._parameters, _LEARNING_RATE, weight_decay=0, fused=True)
        steps = list(itertools.batched(lessons, _LESSONS_A_STEP, strict=False))
        # The same for every step, so that a token counts no more for being in a short answer.
        usual_targets = sum(len(lesson.answer) for lesson in lessons) / len(steps)
        for index, step in enumerate(steps):
            rising, falling = (index + 1) / (_WARM_UP_SHARE * len(steps)), 1 - index / len(steps)
            optimiser.param_groups[0]["lr"] = _LEARNING_RATE * min(rising, falling)
            loss = self._add_gradients(step, usual_targets)
            if not math.isfinite(loss):
                raise failure("training diverged: try another --seed")
            torch.nn.utils.clip_grad_norm_(self._parameters, 1.0, foreach=True)
            optimiser.step()
            optimiser.zero_grad()
            yield len(step), loss

    def _add_gradients(self, lessons: Sequence[Lesson], divisor: float) -> float:
        total = 0.0
        for pack in packs(lessons):
            *inputs, targets = (part.to(self._device) for part in pack)
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
                loss = functional.cross_entropy(self._decoder(*inputs), targets, reduction="sum") / divisor
            torch.autograd.backward(loss)
            total += loss.item()
        return total

    def tensors(self) -> dict[str, Tensor]:
        """The adapter, under the engine's names."""
        return {
            name.replace(".lora_A.default.weight", ".weight.lora_a").replace(
                ".lora_B.default.weight", ".weight.lora_b"
            ): parameter.detach().cpu()
            for name, parameter in self._decoder.named_parameters()
            if parameter.requires_grad
        }
