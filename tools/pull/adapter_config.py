"""What PEFT's adapter_config.json says. Whatever is more than a scaled low-rank update is refused."""

import math
import re
from dataclasses import dataclass
from typing import Any

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import Folder, positive

ADAPTER_CONFIG = "adapter_config.json"
MERGE = "Merge it into its base model with merge_and_unload(), and pull that"
_OBSTACLES = {
    "use_dora": "it is DoRA, which also scales the base's weights",
    "modules_to_save": "it replaces whole modules",
    "trainable_token_indices": "it retrains tokens",
    "lora_bias": "it has biases",
    "layer_replication": "it repeats layers",
    "target_parameters": "it adapts parameters that are not linear layers",
    "alora_invocation_tokens": "it applies only after certain tokens",
    "megatron_config": "its layers are Megatron's",
}
# PEFT gains variants often, under keys of these forms. Those that are not known to be harmless are refused.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_HARMLESS = ("use_rslora", "runtime_config", "eva_config", "velora_config")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica")


@dataclass(frozen=True)
class AdapterConfig:
    base: str  # a repository or a path, as it was given for training; may be empty
    alpha: float
    alpha_patterns: dict[re.Pattern[str], float]
    is_rank_stabilised: bool

    def scale(self, module: str, rank: int) -> float:
        """What PEFT multiplies that module's update by."""
        matching = (alpha for pattern, alpha in self.alpha_patterns.items() if pattern.fullmatch(module))
        return next(matching, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def read_adapter_config(folder: Folder) -> AdapterConfig:
    with folder.interpreting(ADAPTER_CONFIG):
        config: dict[str, Any] = {"lora_alpha": 8} | folder.settings(ADAPTER_CONFIG)
        if obstacle := _obstacle(config):
            raise bad_input(f"cannot convert the adapter {folder.title}: {obstacle}. {MERGE}")
        alphas = config.get("alpha_pattern", {})
        try:
            patterns = {re.compile(rf"(.*\.)?({key})"): positive(alphas, key) for key in alphas}
        except re.PatternError as error:
            raise ValueError(f"a key of alpha_pattern is not a regular expression: {error.msg}") from None
        base = str(config.get("base_model_name_or_path", ""))
        return AdapterConfig(base, positive(config, "lora_alpha"), patterns, bool(config.get("use_rslora")))


def _obstacle(config: dict[str, Any]) -> str | None:
    if config["peft_type"] != "LORA":
        return f"its peft_type is {config['peft_type']!r}, and only 'LORA' is known"
    if config.get("task_type", "CAUSAL_LM") != "CAUSAL_LM":
        return f"its task_type is {config['task_type']!r}, not 'CAUSAL_LM'"
    if config.get("bias", "none") != "none":
        return "it retrains biases (bias)"
    if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
        return f"its init_lora_weights is {start!r}, which may have changed the base's weights"
    for key in (key for key, value in config.items() if value):
        if key in _OBSTACLES:
            return f"{_OBSTACLES[key]} ({key})"
        if _VARIANT.fullmatch(key) and key not in _HARMLESS:
            return f"it is a variant of LoRA that the engine does not compute ({key})"
    return None
