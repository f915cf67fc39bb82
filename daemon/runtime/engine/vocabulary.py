"""Text to tokens and back. Any thread may call it while the model is open."""

import ctypes
import functools
import re
from collections.abc import Iterable, Iterator

from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.engine.model import Model

# A lone surrogate, which no valid UTF-8 holds. Tokenizing breaks here, so a special token's name with one
# inside it is only text.
BREAK = "\udc80"
# The engine needs about 100 bytes of memory for a byte of text, and some splitters recurse on long runs.
_CHUNK_CHARS = 2048
_CACHED_CHUNK_BYTES = 2560  # a byte can take a token of its own, which would make the cache megabytes
_LAST_WORD_START = re.compile(r".*[^\W_](?= [^\W_])", re.DOTALL)
# Some models make these control tokens, but a reply's tool calls are found by them.
_VISIBLE = (b"<tool_call>", b"</tool_call>")


class Vocabulary:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.size = model.vocab_size
        self.piece = functools.lru_cache(maxsize=2048)(self.read_piece)
        self._tokenize_cached = functools.lru_cache(maxsize=128)(self._tokenize)
        specials = self._find_specials()
        self._visible = {token: name for token, name in specials.items() if name in _VISIBLE}
        names = [name.decode(errors="replace") for name in specials.values()]
        self._before_special = re.compile(f"(?={_alternatives(name for name in names if len(name) > 1)})")
        self._special_start = re.compile(self._before_special.pattern + ".", re.DOTALL)
        bos, eos = llama.llama_vocab_bos(self._model.vocab), llama.llama_vocab_eos(self._model.vocab)
        self.end_tokens = frozenset(
            token for token in {*specials, eos} if llama.llama_vocab_is_eog(self._model.vocab, token)
        )
        self.bos_text, self.eos_text = (
            specials.get(token, b"").decode(errors="replace") for token in (bos, eos)
        )
        self._bos: int | None = bos if bos >= 0 and llama.llama_vocab_get_add_bos(self._model.vocab) else None
        # SentencePiece puts a space before whatever it is given; a line break absorbs it.
        newline = self._tokenize("\n")
        self._lead_tokens = len(newline) if self.spell(newline) != b"\n" else 0

    def clear_caches(self) -> None:
        self.piece.cache_clear()
        self._tokenize_cached.cache_clear()

    def _find_specials(self) -> dict[int, bytes]:
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        special = control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        attributes_of, vocab = llama.llama_vocab_get_attr, self._model.vocab
        found = {}
        for token in range(self.size):
            if (attributes := attributes_of(vocab, token)) & special:
                name = self._render(token, special=True)
                # Gemma defines runs of white space as tokens of this kind, and those are ordinary text.
                if attributes & control or name.strip():
                    found[token] = name
        return found

    def _render(self, token: int, special: bool) -> bytes:
        size = 64
        while True:
            buffer = ctypes.create_string_buffer(size)
            length: int = llama.llama_token_to_piece(self._model.vocab, token, buffer, size, 0, special)
            if length >= 0:
                return buffer.raw[:length]
            size = -length

    def read_piece(self, token: int) -> bytes:
        """The bytes a token adds to a reply: none for a control token. `piece` is this with a cache."""
        if token in self.end_tokens:
            return b""
        return self._visible.get(token) or self._render(token, special=False)

    def spell(self, tokens: Iterable[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def escape(self, text: str) -> str:
        """Makes a client's text safe to place among a template's special tokens."""
        return self._special_start.sub(r"\g<0>" + BREAK, text)

    def encode(self, text: str, *, continues: bool = False) -> Tokens:
        """Tokenizes text in which special tokens count. With `continues`, it follows other text directly."""
        tokens = make_tokens()
        for part in text.split(BREAK):
            # The engine splits here too. Doing it first lets unchanged messages come from the cache.
            for index, segment in enumerate(self._before_special.split(part)):
                continues = continues and index == 0
                for chunk in _chunks(segment):
                    if continues and self._lead_tokens:
                        tokens += self._encode_chunk("\n" + chunk)[self._lead_tokens :]
                    else:
                        tokens += self._encode_chunk(chunk)
                    continues = True
        return tokens

    def encode_framed(self, text: str) -> Tokens:
        """Tokenizes a client's text for an encoder, between its marks, such as CLS and SEP."""
        before, after = self._frame
        return sum((self._tokenize(chunk, special=False) for chunk in _chunks(text)), before) + after

    @functools.cached_property
    def _frame(self) -> tuple[Tokens, Tokens]:
        word, framed = self._tokenize("a"), self._tokenize("a", framed=True)
        start = framed.index(word[0])
        return framed[:start], framed[start + len(word) :]

    def with_bos(self, tokens: Tokens) -> Tokens:
        """Starts `tokens` with the model's BOS if it wants one and they lack it."""
        if self._bos is None or (tokens and tokens[0] == self._bos):
            return tokens
        return make_tokens([self._bos]) + tokens

    def respell(self, generated: Tokens, text: str) -> Tokens:
        """Tokens for exactly `text`, keeping as many of `generated` as agree with it, and so their KV."""
        data = text.encode()
        count = offset = 0
        kept_count = kept_offset = 0
        for token in generated:
            piece = self.piece(token)
            if not data.startswith(piece, offset):
                break
            count, offset = count + 1, offset + len(piece)
            if offset == len(data) or data[offset] & 0xC0 != 0x80:
                kept_count, kept_offset = count, offset
        return generated[:kept_count] + self.encode(self.escape(data[kept_offset:].decode()), continues=True)

    def _encode_chunk(self, text: str) -> Tokens:
        is_small = len(text.encode()) <= _CACHED_CHUNK_BYTES
        return self._tokenize_cached(text) if is_small else self._tokenize(text)

    def _tokenize(self, text: str, special: bool = True, framed: bool = False) -> Tokens:
        data = text.encode()
        size = len(data) + 4
        while True:
            buffer = (llama.llama_token * size)()
            count: int = llama.llama_tokenize(
                self._model.vocab, data, len(data), buffer, size, framed, special
            )
            if count >= 0:
                return make_tokens(buffer[:count])
            size = -count


def _chunks(text: str) -> Iterator[str]:
    """Cuts between words, where every splitter cuts too, so the tokens are those of the whole."""
    start = 0
    while len(text) - start > _CHUNK_CHARS:
        words = _LAST_WORD_START.match(text, start, start + _CHUNK_CHARS)
        end = words.end() if words else start + _CHUNK_CHARS
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]


def _alternatives(names: Iterable[str]) -> str:
    """A pattern for any of `names`, shaped as a trie: a flat list of thousands is tried one by one."""
    branches: dict[str, list[str]] = {}
    for name in names:
        if not name:
            return ""
        branches.setdefault(name[0], []).append(name[1:])
    choices = (re.escape(first) + _alternatives(rests) for first, rests in branches.items())
    return f"(?:{'|'.join(choices)})" if branches else "(?!)"
