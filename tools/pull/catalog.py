"""The models that can be pulled by name."""

from dataclasses import dataclass

from llmuxd.daemon.storage.model_store import SHORT_NAMES
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input


@dataclass(frozen=True)
class Recipe:
    """How to make a GGUF file from its publisher's weights."""

    name: str
    repository: str
    revision: str
    files: tuple[str, ...]  # every one that the conversion reads
    least_memory_bytes: int  # the smallest --memory at which it leaves a useful KV pool
    common_tokens: int | None = None  # cuts the vocabulary for English: see `Tokenizer.cut`
    embeds: bool = False

    @property
    def file_name(self) -> str:
        return f"{SHORT_NAMES[self.name]}.gguf"

    @property
    def quantisation(self) -> str:
        return SHORT_NAMES[self.name].rpartition("-")[2]

    @property
    def is_for_english(self) -> bool:
        return self.common_tokens is not None


_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_GRANITE = (
    "ibm-granite/granite-4.0-350m",
    "bd8a1497065c0d6ba1ef19af6b0d2b14bacf71c2",
    ("chat_template.jinja", *_FILES),
)
_SMOLLM2 = ("HuggingFaceTB/SmolLM2-135M-Instruct", "12fd25f77366fa6b3b4b768ec3050bf629380bac", _FILES)
_BERT_FILES = ("modules.json", "sentence_bert_config.json", "1_Pooling/config.json", *_FILES)
_MINILM = ("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", _BERT_FILES)
_MULTILINGUAL = (
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    _BERT_FILES,
)

# Best first.
RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("granite", *_GRANITE, 384 * MIB),
        Recipe("granite-en", *_GRANITE, 316 * MIB, common_tokens=28_000),
        Recipe("smollm2", *_SMOLLM2, 250 * MIB),
        Recipe("smollm2-q4", *_SMOLLM2, 190 * MIB),
        Recipe("minilm", *_MINILM, 96 * MIB, embeds=True),
        Recipe("minilm-multilingual", *_MULTILINGUAL, 320 * MIB, embeds=True),
    )
}
CHAT_RECIPES = {name: recipe for name, recipe in RECIPES.items() if not recipe.embeds}


def best_fitting(budget_bytes: int, *, english_will_do: bool = False) -> Recipe:
    for recipe in CHAT_RECIPES.values():
        if recipe.least_memory_bytes <= budget_bytes and (english_will_do or not recipe.is_for_english):
            return recipe
    raise bad_input(
        f"no model fits in {budget_bytes // MIB} MiB: the smallest, {recipe.name}, "
        f"needs {recipe.least_memory_bytes // MIB} MiB"
    )
