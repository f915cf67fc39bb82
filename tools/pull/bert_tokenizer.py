"""An embedding model's vocabulary, WordPiece or Unigram, in the engine's terms."""

import base64
from dataclasses import dataclass
from typing import Any

import gguf
from gguf import TokenType

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import USE_UPSTREAM, Folder
from llmuxd.tools.pull.pre_tokenizer import flatten

_WORD_START = "▁"


@dataclass(frozen=True)
class _WordPiece:
    lowers_case: bool
    strips_accents: bool

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("bert")
        writer.add_bool("tokenizer.ggml.normalizer.lowercase", self.lowers_case)
        writer.add_bool("tokenizer.ggml.normalizer.strip_accents", self.strips_accents)


@dataclass(frozen=True)
class _Unigram:
    scores: list[float]
    character_map: bytes  # SentencePiece's rules for normalising text

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("t5")
        writer.add_token_scores(self.scores)
        writer.add_precompiled_charsmap(self.character_map)
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        writer.add_add_eos_token(True)


@dataclass(frozen=True)
class BertTokenizer:
    scheme: _WordPiece | _Unigram
    texts: list[str]
    special: frozenset[int]
    first: int  # the tokens that are put around every text
    last: int
    unknown: int

    def write(self, writer: gguf.GGUFWriter) -> None:
        self.scheme.write(writer)
        kinds = dict.fromkeys(self.special, TokenType.CONTROL) | {self.unknown: TokenType.UNKNOWN}
        writer.add_token_list(self.texts)
        writer.add_token_types([kinds.get(row, TokenType.NORMAL) for row in range(len(self.texts))])
        writer.add_add_bos_token(True)
        writer.add_bos_token_id(self.first)
        writer.add_eos_token_id(self.last)
        writer.add_sep_token_id(self.last)
        writer.add_unk_token_id(self.unknown)


def read_bert_tokenizer(folder: Folder, embedding_rows: int, lowers_case: bool) -> BertTokenizer:
    """`lowers_case` is whether sentence-transformers does so before the tokenizer sees a text."""
    with folder.interpreting("tokenizer.json"):
        source = folder.json("tokenizer.json")
        model, added = source["model"], source.get("added_tokens") or []
        special = frozenset(token["id"] for token in added)
        if words := [token["content"] for token in added if not token["special"]]:
            raise _refusal(f"has added words, such as {words[0]!r}, which the engine would not find")
        scheme: _WordPiece | _Unigram
        if model["type"] == "WordPiece":
            scheme, unknown = _word_piece(source, lowers_case), model["vocab"][model["unk_token"]]
            # WordPiece marks the pieces that continue a word, and the engine those that start one.
            prefix = model["continuing_subword_prefix"]
            by_row = {
                row: text.removeprefix(prefix) if text.startswith(prefix) else _WORD_START + text
                for text, row in model["vocab"].items()
            }
        elif model["type"] == "Unigram":
            scheme, unknown = _unigram(source, lowers_case), model["unk_id"]
            by_row = {row: text for row, (text, _) in enumerate(model["vocab"])}
        else:
            raise _refusal(
                f"is of the {model['type']} kind, and only WordPiece and Unigram are known for BERT"
            )
        by_row |= {token["id"]: token["content"] for token in added}
        if sorted(by_row) != list(range(len(by_row))):
            raise ValueError("its tokens are not numbered from 0 without a gap")
        if len(by_row) > embedding_rows:
            raise bad_input(f"tokenizer.json has {len(by_row)} tokens, but the model only {embedding_rows}")
        first, last = _enclosing(source["post_processor"])
        if not {first, last, unknown} <= by_row.keys():
            raise ValueError("it names a special token that it does not have")
    return BertTokenizer(scheme, [by_row[row] for row in range(len(by_row))], special, first, last, unknown)


def _word_piece(source: dict[str, Any], lowers_case: bool) -> _WordPiece:
    match flatten(source["normalizer"], "normalizers"), source["pre_tokenizer"]:
        case [{"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True} as steps], {
            "type": "BertPreTokenizer"
        }:
            strips_accents = steps["lowercase"] if steps["strip_accents"] is None else steps["strip_accents"]
            return _WordPiece(bool(lowers_case or steps["lowercase"]), bool(strips_accents))
    raise _refusal("normalises or splits text otherwise than BERT")


def _unigram(source: dict[str, Any], lowers_case: bool) -> _Unigram:
    normalizers = flatten(source["normalizer"], "normalizers")
    splitters = flatten(source["pre_tokenizer"], "pretokenizers")
    if lowers_case or source["model"].get("byte_fallback"):
        raise _refusal("is Unigram with do_lower_case or byte_fallback, which the engine would not apply")
    maps = [step["precompiled_charsmap"] for step in normalizers if step["type"] == "Precompiled"]
    others = [step for step in normalizers + splitters if not _is_sentencepiece_step(step)]
    if others or len(maps) != 1 or not any(step["type"] == "Metaspace" for step in splitters):
        raise _refusal("normalises or splits text otherwise than SentencePiece")
    scores = [float(score) for _, score in source["model"]["vocab"]]
    beyond = [token for token in source.get("added_tokens") or [] if token["id"] >= len(scores)]
    return _Unigram(scores + [0.0] * len(beyond), base64.b64decode(maps[0], validate=True))


def _is_sentencepiece_step(step: dict[str, Any]) -> bool:
    """Versions of transformers spell its handling of spaces in several ways."""
    match step:
        case {"type": "Precompiled" | "WhitespaceSplit" | "Strip"}:
            return True
        case {"type": "Replace", "pattern": {"Regex": " {2,}"}, "content": " " | "▁"}:
            return True
        case {"type": "Metaspace", "replacement": "▁"}:
            return step.get("add_prefix_space", True) and step.get("prepend_scheme") != "never"
    return False


def _enclosing(post_processor: dict[str, Any] | None) -> tuple[int, int]:
    match post_processor:
        case {"cls": [_, int(first)], "sep": [_, int(last)]}:
            return first, last
        case {
            "single": [{"SpecialToken": {"id": start}}, {"Sequence": _}, {"SpecialToken": {"id": end}}],
            "special_tokens": dict(known),
        }:
            (first,), (last,) = known[start]["ids"], known[end]["ids"]
            return first, last
    raise _refusal("does not put one special token at each end of a text")


def _refusal(obstacle: str) -> LlmuxdError:
    return bad_input(f"tokenizer.json {obstacle}. {USE_UPSTREAM}")
