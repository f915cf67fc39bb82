"""A folder's vocabulary, special tokens and chat template, in the engine's terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import gguf
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.pre_tokenizer import flatten, recognise

_ASCII = frozenset(letter for byte, letter in bytes_to_unicode().items() if byte < 0x80)
_SPACE = bytes_to_unicode()[ord(" ")]
_JSON_MARKS = frozenset(bytes_to_unicode()[byte] for byte in b'{}[]",:. \n0123456789')
_ROW_MULTIPLE = 32  # the engine's fast ARM kernels take an output layer only in whole groups of rows
_END_ROLES = ("eos", "eot", "eom")  # the engine ends a reply at each of them


class Token(NamedTuple):
    row: int  # in the publisher's embedding
    text: str
    kind: TokenType


@dataclass(frozen=True)
class Tokenizer:
    pre_tokenizer: str
    tokens: list[Token]
    merges: list[tuple[str, str]]
    roles: dict[str, str]  # the text of "bos", "eos" and so on
    adds_bos: bool
    chat_template: str
    notes: list[str]  # where the daemon will differ from transformers

    def cut(self, common_tokens: int) -> Tokenizer:
        """Drops most ASCII tokens past the first so many, which BPE numbers from the most frequent down.

        The bytes come first and stay, so any text can still be spelled. So do the few tokens that are not
        ASCII, without which a character would take three or four. JSON needs two kinds that are rare in
        prose: a common word without its leading space, and punctuation such as `"}}`, or strings run on.
        """
        kept = {
            text
            for row, text, kind in self.tokens
            if row < common_tokens
            or kind != TokenType.NORMAL
            or not _ASCII.issuperset(text)
            or _JSON_MARKS.issuperset(text)
        }
        ranks = {pair: rank for rank, pair in enumerate(self.merges)}
        words = kept | {text.removeprefix(_SPACE) for row, text, _ in self.tokens if row < common_tokens}
        kept.update(piece for word in words for piece in _merge_steps(word, ranks))
        spare = [token.text for token in self.tokens if token.text not in kept]
        kept.update(spare[: -len(kept) % _ROW_MULTIPLE])
        tokens = [token for token in self.tokens if token.text in kept]
        merges = [pair for pair in self.merges if kept.issuperset((*pair, "".join(pair)))]
        return replace(self, tokens=tokens, merges=merges)

    def write(self, writer: gguf.GGUFWriter) -> None:
        texts = [token.text for token in self.tokens]
        writer.add_vocab_size(len(texts))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(texts)
        writer.add_token_types([token.kind for token in self.tokens])
        writer.add_add_bos_token(self.adds_bos)
        writer.add_token_merges([" ".join(pair) for pair in self.merges])
        for role, text in self.roles.items():
            getattr(writer, f"add_{role}_token_id")(texts.index(text))
        writer.add_chat_template(self.chat_template)


def _merge_steps(word: str, ranks: dict[tuple[str, str], int]) -> Iterator[str]:
    """Every token that BPE makes on its way through `word`. Without any one, it would end elsewhere."""
    pieces = list(word)
    while found := [(ranks[pair], at) for at, pair in enumerate(pairwise(pieces)) if pair in ranks]:
        _, at = min(found)
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
        yield pieces[at]


def read_tokenizer(folder: Folder, embedding_rows: int) -> Tokenizer:
    source = folder.json("tokenizer.json")
    with folder.interpreting("tokenizer_config.json"):
        settings = folder.json("tokenizer_config.json")
        roles, template = _roles(folder, settings), _chat_template(folder, settings)
        listed = {
            (int(row), added["content"]) for row, added in settings.get("added_tokens_decoder", {}).items()
        }
    with folder.interpreting("tokenizer.json"):
        pre_tokenizer, merges = recognise(source), _merges(source["model"])
        tokens = _tokens(source, merges, roles, embedding_rows)
        _refuse_stripping(source, template, roles)
        if strays := listed - {(added["id"], added["content"]) for added in source.get("added_tokens", [])}:
            raise bad_input(
                f"tokenizer_config.json and tokenizer.json disagree about the token {min(strays)}"
            )
        # transformers gives a chat only the BOS that its template writes.
        bos = roles.get("bos")
        adds_bos = (
            bos is not None and _leads_with(source, bos) and ("bos_token" in template or bos in template)
        )
    texts = {token.text for token in tokens}
    if unknown := [role for role in ("bos", "eos") if role in roles and roles[role] not in texts]:
        raise bad_input(f"the {unknown[0]}_token, {roles[unknown[0]]!r}, is not in tokenizer.json")
    ends, notes = _ends(folder, tokens, roles.get("eos"))
    roles = {role: text for role, text in roles.items() if text in texts} | ends
    try:
        ChatTemplate(template, bos or "", roles["eos"])
    except StartupError as error:
        raise bad_input(f"{folder.title}: {str(error).rpartition(';')[0]}") from None
    words = [
        text for _, text, kind in tokens if kind == TokenType.USER_DEFINED and text.strip()[:1].isalnum()
    ]
    if words:
        notes.append(
            f"The model can write its added words, such as {words[0]!r}, but reads them as ordinary text: "
            "the daemon lets no client's text become an added token."
        )
    return Tokenizer(pre_tokenizer, tokens, merges, roles, adds_bos, template, notes)


def _roles(folder: Folder, settings: dict[str, Any]) -> dict[str, str]:
    # Before tokenizer_config.json listed the added tokens, this file had the last word.
    if "special_tokens_map.json" in folder:
        older = folder.json("special_tokens_map.json")
        settings = older | settings if "added_tokens_decoder" in settings else settings | older
    named = {role: settings.get(f"{role}_token") for role in ("bos", "eos", "unk", "pad")}
    return {role: name if isinstance(name, str) else name["content"] for role, name in named.items() if name}


def _chat_template(folder: Folder, settings: dict[str, Any]) -> str:
    if "chat_template.jinja" in folder:
        return folder.text("chat_template.jinja")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    if not isinstance(template, str):
        raise bad_input(
            f"{folder.title} has no chat template: "
            "save the one that it was trained with as chat_template.jinja"
        )
    return template


def _merges(model: dict[str, Any]) -> list[tuple[str, str]]:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [(left, right) for left, right in pairs]
    if not merges:
        raise ValueError("it has no merges")
    for left, right in merges:
        if left + right not in model["vocab"]:
            raise ValueError(f"it merges to {left + right!r}, which is not in its vocabulary")
    return merges


def _tokens(
    source: dict[str, Any], merges: list[tuple[str, str]], roles: dict[str, str], embedding_rows: int
) -> list[Token]:
    by_row = {row: Token(row, text, TokenType.NORMAL) for text, row in source["model"]["vocab"].items()}
    merged = {left + right for left, right in merges}
    for added in source.get("added_tokens", []):
        row, text = added["id"], added["content"]
        # Control tokens are never printed, so markup such as <tool_call> must stay user-defined.
        if added["special"] or (text.startswith("<|") and text.endswith("|>")):
            by_row[row] = Token(row, text, TokenType.CONTROL)
        elif row not in by_row or (len(text) > 1 and text not in merged):  # else ordinary text reaches it
            by_row[row] = Token(row, text, TokenType.USER_DEFINED)
    for token in list(by_row.values()):
        if not 0 <= token.row < embedding_rows:
            if token.text != roles.get("pad"):  # which training may have added, and never fed
                raise bad_input(
                    f"the tokenizer has {token.text!r} at {token.row}, but the model has "
                    f"{embedding_rows} tokens: it is another model's, or the embedding was not resized"
                )
            del by_row[token.row]
    # Rows past the last token only pad the embedding. They are left out, or they could be sampled.
    tokens = [
        by_row.get(row) or Token(row, f"[PAD{row}]", TokenType.UNUSED) for row in range(max(by_row) + 1)
    ]
    if len({token.text for token in tokens}) < len(tokens):
        raise ValueError("two of its tokens have the same text")
    return tokens


def _refuse_stripping(source: dict[str, Any], template: str, roles: dict[str, str]) -> None:
    """Only a template can put an added token in a prompt, so the others' rules do not matter."""
    written = template + "".join(text for role, text in roles.items() if f"{role}_token" in template)
    for added in source.get("added_tokens", []):
        for rule in ("lstrip", "rstrip", "single_word"):
            if added.get(rule) and added["content"] in written:
                raise bad_input(
                    f"the token {added['content']!r} has {rule} set, which the engine would ignore"
                )


def _leads_with(source: dict[str, Any], text: str) -> bool:
    steps = flatten(source.get("post_processor"), "processors")
    return any(
        step["single"][0].get("SpecialToken", {}).get("id") == text for step in steps if "single" in step
    )


def _ends(folder: Folder, tokens: list[Token], eos: str | None) -> tuple[dict[str, str], list[str]]:
    """The tokens that end a reply, by role, and notes. A fine-tune often updates only one of the files."""
    file = "generation_config.json" if "generation_config.json" in folder else "config.json"
    given = folder.json(file).get("eos_token_id")
    added = {
        token.row: token.text for token in tokens if token.kind not in (TokenType.NORMAL, TokenType.UNUSED)
    }
    rows = given if isinstance(given, list) else [] if given is None else [given]
    with folder.interpreting(file):
        texts = list(dict.fromkeys(filter(None, [eos, *map(added.get, rows)])))
    if not 0 < len(texts) <= len(_END_ROLES):
        raise bad_input(
            f"{folder.title} has {len(texts)} tokens that end a reply "
            f"(eos_token, and eos_token_id in {file}); the engine takes 1 to {len(_END_ROLES)}"
        )
    notes = [
        f"eos_token_id {row} in {file} is not special, and is ignored." for row in rows if row not in added
    ]
    return dict(zip(_END_ROLES, texts, strict=False)), notes
