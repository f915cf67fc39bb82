"""Finds the engine's name for the way in which a tokenizer.json splits text before merging it."""

from typing import Any

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import USE_UPSTREAM

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BY_THREE_DIGITS, _BY_DIGIT = _WORDS % r"\p{N}{1,3}", _WORDS % r"\p{N}"
# By the steps, and by whether a word that is in the vocabulary skips the merges.
_ENGINE_NAMES = {
    (("bytes by word",), False): "gpt-2",
    (("digits", "bytes by word"), False): "smollm",
    ((_BY_THREE_DIGITS, "bytes"), False): "dbrx",
    ((_BY_THREE_DIGITS, "bytes"), True): "llama-bpe",
    ((_BY_DIGIT, "bytes"), False): "qwen2",
}


def recognise(tokenizer: dict[str, Any]) -> str:
    """A wrong guess would load and run, and only answer worse. So there is none."""
    model = tokenizer["model"]
    steps = tuple(map(_describe, flatten(tokenizer.get("pre_tokenizer"), "pretokenizers")))
    has_affixes = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if model.get("byte_fallback") or model.get("type", "BPE") != "BPE" or has_affixes:
        kind = "SentencePiece" if model.get("byte_fallback") else model.get("type")
        obstacle = f"is of the {kind} kind, and only byte-level BPE is known"
    elif normalizers := flatten(tokenizer.get("normalizer"), "normalizers"):
        obstacle = f"has a normalizer ({normalizers[0]['type']}), which the engine would not apply"
    elif name := _ENGINE_NAMES.get((steps, bool(model.get("ignore_merges")))):
        return name
    else:
        obstacle = f"has an unknown pre-tokenizer ({', then '.join(steps)[:300] or 'none'})"
    raise bad_input(f"tokenizer.json {obstacle}. {USE_UPSTREAM}")


def flatten(step: dict[str, Any] | None, parts_key: str) -> list[dict[str, Any]]:
    """The steps of one stage of a tokenizer, which may be nothing, one step or a sequence."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    return [inner for part in step[parts_key] for inner in flatten(part, parts_key)]


def _describe(step: dict[str, Any]) -> str:
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "bytes by word" if step.get("use_regex", True) else "bytes"
        case {"type": "Digits", "individual_digits": True}:
            return "digits"
        # The known patterns match every character, so these two come to the same.
        case {"type": "Split", "pattern": {"Regex": str(pattern)}} if (step["behavior"], step["invert"]) in (
            ("Isolated", False),
            ("Removed", True),
        ):
            return pattern
    return str(step)
