"""Finds the tokens that a grammar allows next, without testing the whole vocabulary."""

import bisect
import threading
from array import array
from collections.abc import Callable, Sequence

from llmuxd.daemon.decoding.structured.json_cursor import Cursor
from llmuxd.daemon.decoding.structured.matcher import Grammar, State, too_ambiguous

# Sorting makes an object of each piece, so a larger group is first split by its next byte.
_MAX_SORTED_AT_ONCE = 2048
# How much building of new states one step of effort pays for, and how much one search may do in all.
_WORK_PER_STEP = 20
_MAX_WORK = 400_000


class TokenIndex:
    """Holds 8 bytes for each token, and its text. It is built by `prepare`, or else on first use."""

    def __init__(self, piece: Callable[[int], bytes], size: int) -> None:
        self._piece = piece
        self._size = size
        self._lock = threading.Lock()
        # The pieces in byte order, end to end; where each starts; and the token that it belongs to.
        self._text = b""
        self._starts = array("I")
        self._tokens = array("I")

    def prepare(self) -> None:
        """Any thread may call this ahead of time, if it may call `piece`."""
        with self._lock:
            if self._starts:
                return
            text, starts, tokens = bytearray(), array("I", [0]), array("I")
            groups: list[tuple[Sequence[int], int]] = [(range(self._size), 0)]
            while groups:
                group, depth = groups.pop()
                if len(group) > _MAX_SORTED_AT_ONCE and depth >= 0:
                    groups += self._split(group, depth)
                    continue
                for piece, token in sorted(zip(map(self._piece, group), group, strict=True)):
                    if piece:
                        text += piece
                        starts.append(len(text))
                        tokens.append(token)
            self._text, self._tokens, self._starts = bytes(text), tokens, starts

    def _split(self, group: Sequence[int], depth: int) -> list[tuple[Sequence[int], int]]:
        """Groups by the byte at `depth`, last first. Pieces that end before it get a depth of -1."""
        by_byte = [array("I") for _ in range(257)]
        for token, piece in zip(group, map(self._piece, group), strict=True):
            by_byte[piece[depth] if depth < len(piece) else 256].append(token)
        return [*((tokens, depth + 1) for tokens in by_byte[255::-1] if tokens), (by_byte[256], -1)]

    def _piece_at(self, position: int) -> bytes:
        return self._text[self._starts[position] : self._starts[position + 1]]

    def starting_with(self, prefix: bytes) -> Sequence[int]:
        self.prepare()
        positions = range(len(self._tokens))
        # UTF-8 never holds 0xFF.
        first, end = (
            bisect.bisect_left(positions, text, key=self._piece_at) for text in (prefix, prefix + b"\xff")
        )
        return self._tokens[first:end]

    def allowed(self, state: State, effort: int | None, cursor: Cursor | None = None) -> Sequence[int] | None:
        """The tokens whose whole piece is accepted, or None if finding them takes over `effort` steps.

        In JSON, the pieces are read through `cursor`, which is at `state`.
        """
        key = self if cursor is None else (self, *cursor[1:])
        # An int is the greatest effort that was too little.
        known: Sequence[int] | int = state.notes.get(key, -1)
        if not isinstance(known, int):
            return known
        if effort is not None and effort <= known:
            return None
        self.prepare()
        tokens = self._search(cursor or state, state.grammar, effort)
        if tokens is None:
            state.grammar.memo.store(state.notes, key, effort, 200)
        else:
            state.grammar.memo.store(state.notes, key, tokens, 300 + 5 * len(tokens))
        return tokens

    def _search(self, start: State | Cursor, grammar: Grammar, effort: int | None) -> Sequence[int] | None:
        positions, piece_at = range(len(self._tokens)), self._piece_at
        work_limit = grammar.work + (_MAX_WORK if effort is None else min(_MAX_WORK, effort * _WORK_PER_STEP))
        found, position = array("I"), 0
        for _ in range(len(positions) if effort is None else effort):
            if position == len(positions) or grammar.work > work_limit:
                break
            piece = piece_at(position)
            reached, num_matched = start.walk(piece)
            if num_matched == len(piece):
                found.append(self._tokens[position])
                position += 1
                continue
            # Skip to the next byte that is allowed after the same prefix.
            refused = piece[num_matched]
            higher = (reached.next_bytes | 1 << 0xFF) >> refused
            target = piece[:num_matched] + bytes([refused + (higher & -higher).bit_length() - 1])
            position = bisect.bisect_left(positions, target, position + 1, key=piece_at)
        if position == len(positions):
            return found
        if effort is None:
            raise too_ambiguous()
        return None
