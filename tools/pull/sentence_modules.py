"""What sentence-transformers does around a model: how long a text it takes, and how it makes one vector."""

from typing import Any, NamedTuple

from gguf import PoolingType

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import Folder, count

MODULES = "modules.json"
_TRANSFORMER = "sentence_bert_config.json"
_PROMPTS = "config_sentence_transformers.json"
_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_sqrt_len": PoolingType.MEAN,  # the same direction, and vectors are given at unit length
    "cls": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}


class SentenceModules(NamedTuple):
    pooling: PoolingType
    max_tokens: int | None
    lowers_case: bool
    notes: list[str]  # where the daemon will differ from sentence-transformers


def read_sentence_modules(folder: Folder) -> SentenceModules:
    if MODULES not in folder:
        raise bad_input(
            f"{folder.title} has no {MODULES} to say how its tokens become one vector: "
            "load it with sentence-transformers, and save it from there"
        )
    with folder.interpreting(MODULES):
        modules = folder.parsed(MODULES)
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
            raise bad_input(
                f"cannot convert {folder.title}: its modules are {', '.join(kinds)}, "
                "and only Transformer, Pooling and Normalize are known"
            )
        pooling = _pooling(folder, f"{modules[1]['path']}/config.json")
    settings = folder.json(_TRANSFORMER) if _TRANSFORMER in folder else {}
    lowers_case = bool(settings.get("do_lower_case"))
    return SentenceModules(pooling, _max_tokens(folder, settings), lowers_case, _notes(folder))


def _pooling(folder: Folder, file: str) -> PoolingType:
    with folder.interpreting(file):
        config = folder.json(file)
        # Older versions write a flag for each mode.
        flagged = [key.removeprefix("pooling_mode_") for key, is_on in config.items() if is_on is True]
        modes = config.get("pooling_mode") or [flag for flag in flagged if f"pooling_mode_{flag}" in config]
        mode = modes if isinstance(modes, str) else " and ".join(modes)
    if (pooling := _POOLINGS.get(mode.removesuffix("_tokens").removesuffix("_token"))) is None:
        raise bad_input(
            f"cannot convert {folder.title}: it pools by {mode or 'nothing'}, "
            f"and only one of {', '.join(_POOLINGS)} is known"
        )
    return pooling


def _max_tokens(folder: Folder, settings: dict[str, Any]) -> int | None:
    if settings.get("max_seq_length") is not None:
        with folder.interpreting(_TRANSFORMER):
            return count(settings, "max_seq_length")
    # Newer versions leave it with the tokenizer, where an enormous number means none.
    length = folder.json("tokenizer_config.json").get("model_max_length")
    return length if isinstance(length, int) and length > 0 else None


def _notes(folder: Folder) -> list[str]:
    with folder.interpreting(_PROMPTS):
        prompts = (folder.json(_PROMPTS).get("prompts") or {}) if _PROMPTS in folder else {}
        if not (prefixes := [f"{prefix!r} ({use})" for use, prefix in prompts.items() if prefix]):
            return []
    return [f"The model expects texts to begin with {' or '.join(prefixes)}: the daemon adds no prefix."]
