"""Keeps an array's items, or an object's keys, apart by reading their text, since no grammar can."""

import json
from collections.abc import Container, Hashable, Iterator
from typing import Any, NamedTuple

from llmuxd.daemon.decoding.structured.nodes import Machine, MachineNode, Node
from llmuxd.daemon.decoding.structured.numerals import EXACT_DIGITS

# The registers that tell the matcher where such an array or object is about to open, and where it is open.
OPENING, _OPENED, OPEN = "opening", "opened", "open"
ALL_BYTES = (1 << 256) - 1
_QUOTE, _BACKSLASH = b'"\\'
_WORD_BYTES = frozenset(b"+-.0123456789Eaeflnrstu")


class Distinct(MachineNode):
    """A bracket, and the `rest` up to and with its partner. There must be enough values for its minimum."""

    __slots__ = ("_bracket",)

    def __init__(self, bracket: bytes, rest: Node) -> None:
        super().__init__(rest)
        self._bracket = bracket[0]

    def machine(self, finishing: Container[Node]) -> Machine | None:
        return _Marker(self._bracket) if self.parts[0] in finishing else None


class _Marker(Machine):
    __slots__ = ("_bracket",)
    start = OPENING
    num_bytes = 48

    def __init__(self, bracket: int) -> None:
        self._bracket = bracket

    def can_end(self, register: str) -> bool:
        return register == OPEN

    def steps(self, register: str) -> Iterator[tuple[int, str]]:
        if register == OPENING:
            yield self._bracket, _OPENED

    def calls(self, register: str) -> Iterator[tuple[int, str]]:
        if register == _OPENED:
            yield 0, OPEN


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset(zip(value, map(identity, value.values()), strict=True))
    if isinstance(value, list):
        return "array", *map(identity, value)
    return ("boolean", value) if isinstance(value, bool) else value


class _Item(NamedTuple):
    identity: Hashable
    # Its strings in their usual spelling, its other scalars' identities, and its opening brackets.
    tokens: tuple[Hashable, ...]


class _Collection(NamedTuple):
    """An open array or object. Its `rivals` are the earlier items that the current one may yet equal."""

    is_object: bool
    earlier: tuple[_Item, ...] = ()
    rivals: tuple[_Item, ...] = ()
    # The current item so far, without the token being read. None within an object's value.
    text: bytes | None = b""
    tokens: tuple[Hashable, ...] = ()
    depth: int = 0

    def with_token(self, text: bytes, token: Hashable) -> _Collection:
        if self.text is None:
            return self
        count = self.tokens.count(token)
        rivals = tuple(rival for rival in self.rivals if rival.tokens.count(token) > count)
        return self._replace(rivals=rivals, text=self.text + text, tokens=(*self.tokens, token))

    def with_punctuation(self, byte: int) -> _Collection | None:
        """None if it ends an item that came before. The depth is -1 once the collection has closed."""
        depth, mark = self.depth + (byte in b"[{") - (byte in b"]}"), bytes([byte])
        if depth > self.depth:
            return self.with_token(mark, mark)._replace(depth=depth)
        if self.depth or byte not in b",:]}":
            return self._replace(text=None if self.text is None else self.text + mark, depth=depth)
        earlier = self.earlier
        if self.text:
            item = _Item(identity(json.loads(self.text)), self.tokens)
            if any(rival.identity == item.identity for rival in self.rivals):
                return None
            earlier += (item,)
        if mark == b":":
            return _Collection(self.is_object, earlier, text=None)
        return _Collection(self.is_object, earlier, earlier, depth=depth)


class Reading(NamedTuple):
    """The collections that are open, outermost first, and the part of a token that has been read."""

    collections: tuple[_Collection, ...] = ()
    token: bytes = b""

    @property
    def in_string(self) -> bool:
        return self.token.startswith(b'"')

    @property
    def num_rivals(self) -> int:
        return sum(len(collection.rivals) for collection in self.collections)

    @property
    def is_past_fresh_item(self) -> bool:
        """Just after a comma of the innermost collection, with no rival for those around it."""
        *outer, innermost = self.collections
        return not self.token and innermost.text == b"" and not any(each.rivals for each in outer)

    def opened(self, bracket: int) -> Reading:
        return Reading((*self.collections, _Collection(is_object=bracket == ord("{"))))

    def extended(self, data: bytes) -> Reading:
        """After more of a string, which `data` does not end."""
        token = self.token + data
        if not self.num_rivals or (prefix := _usual_spelling(token)) is None:
            return Reading(self.collections, token)
        collections = (
            each._replace(rivals=tuple(rival for rival in each.rivals if any(_strings_after(prefix, rival))))
            for each in self.collections
        )
        return Reading(tuple(collections), token)

    def after(self, byte: int) -> Reading | None:
        """None if the byte ends an item that came before."""
        token, collections = self.token, self.collections
        if self.in_string:
            num_backslashes = len(token) - len(token.rstrip(b"\\"))
            if byte != _QUOTE or num_backslashes % 2:
                return self.extended(bytes([byte]))
            spelling = b'%s"' % _usual_spelling(token)
            return Reading(tuple(each.with_token(spelling, spelling) for each in collections))
        # A number that is taken has endless other spellings, and a search for a fresh one would try them all.
        may_respell = byte in b"eE" or (byte in _WORD_BYTES and len(token) > EXACT_DIGITS)
        if may_respell and token[-1:].isdigit() and self._rival_has(json.loads(token)):
            return None
        if byte == _QUOTE or byte in _WORD_BYTES:
            return Reading(collections, token + bytes([byte]))
        if token:
            collections = tuple(each.with_token(token, identity(json.loads(token))) for each in collections)
        moved = [each.with_punctuation(byte) for each in collections]
        return None if None in moved else Reading(tuple(each for each in moved if each and each.depth >= 0))

    def _rival_has(self, token: Hashable) -> bool:
        return any(token in rival.tokens for each in self.collections for rival in each.rivals)

    def risky_bytes(self) -> int:
        """A mask of the bytes after which an item may still, or again, equal an earlier one."""
        if not self.in_string:
            return ALL_BYTES
        if not self.num_rivals:
            return 0
        if (prefix := _usual_spelling(self.token)) is None:
            return ALL_BYTES
        rivals = (rival for each in self.collections for rival in each.rivals)
        following = {rest[0] for rival in rivals for rest in _strings_after(prefix, rival)}
        return sum(1 << byte for byte in following | {_BACKSLASH})


def _usual_spelling(token: bytes) -> bytes | None:
    """Of an unfinished string. None if it stops too early in an escape or a character to tell."""
    if _BACKSLASH not in token:
        return token
    try:
        return json.dumps(json.loads(token + b'"'), ensure_ascii=False).encode()[:-1]
    except ValueError:
        return None


def _strings_after(prefix: bytes, item: _Item) -> Iterator[bytes]:
    strings = (token for token in item.tokens if isinstance(token, bytes))
    return (string[len(prefix) :] for string in strings if string.startswith(prefix))
