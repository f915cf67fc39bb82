"""The models that can be pulled by name."""

from dataclasses import dataclass

from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input


@dataclass(frozen=True)
class Recipe:
    """How to make a GGUF file from its publisher's weights."""

    name: str
    repository: str
    revision: str
    pre_tokenizer: str  # the engine's name for the tokenizer's splitting rules
    files: tuple[str, ...]  # every one that the conversion reads
    quantisation: str
    least_memory_bytes: int  # the smallest --memory at which it leaves a useful KV pool

    @property
    def title(self) -> str:
        return self.repository.rpartition("/")[2]

    @property
    def file_name(self) -> str:
        return f"{self.title}-{self.quantisation}.gguf"


_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_GRANITE = (
    "ibm-granite/granite-4.0-350m",
    "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    "dbrx",
    ("chat_template.jinja", *_FILES),
)
_SMOLLM2 = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "smollm",
    _FILES,
)

# Best first.
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("granite", *_GRANITE, "Q5_K_M", 384 * MIB),
        Recipe("smollm2", *_SMOLLM2, "Q8_0", 250 * MIB),
        Recipe("smollm2-q4", *_SMOLLM2, "Q4_0", 190 * MIB),
    )
}


def best_fitting(budget_bytes: int) -> Recipe:
    for recipe in RECIPES.values():
        if recipe.least_memory_bytes <= budget_bytes:
            return recipe
    raise bad_input(
        f"no model fits in {budget_bytes // MIB} MiB: the smallest, {recipe.name}, "
        f"needs {recipe.least_memory_bytes // MIB} MiB"
    )
