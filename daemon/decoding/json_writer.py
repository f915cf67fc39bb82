"""Samples JSON and tool calls.

The writer follows the model for as long as the grammar allows its own tokens, so a reply that would have been
valid without a schema is that very reply. Once a token is refused, there is no such reply left to keep, and
it steers: it writes forced text and required keys itself, and leaves only the values to the model.
"""

import collections
import itertools
import re
from collections.abc import Callable, Sequence

from llmuxd.daemon.decoding.pickers import LONGEST_JUMP, ConstrainedWriter, Spelling
from llmuxd.daemon.decoding.structured.json_cursor import NUMBER_BYTES, QUOTE, Cursor, Mode
from llmuxd.daemon.decoding.structured.json_layout import LayoutPredictor
from llmuxd.daemon.decoding.structured.json_pointer import pointer_at_end
from llmuxd.daemon.decoding.structured.key_order import KeyOrder
from llmuxd.daemon.decoding.structured.nearest import is_same_number
from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.daemon.decoding.structured.tool_calls import OPEN_TAG
from llmuxd.daemon.runtime.engine.sampler import Sampler, Sampling
from llmuxd.daemon.runtime.engine.step import Pick
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary

_TAG = OPEN_TAG.encode()
_NUMBER_AND_COMMA = re.compile(rb"[0-9],$")
# Indentation and spaces take a model fewer than this many tokens for each one of the compact text.
_LAYOUT_GROWTH = 4


class JsonWriter(ConstrainedWriter):
    def __init__(
        self,
        sampler: Sampler,
        vocabulary: Vocabulary,
        sampling: Sampling,
        index: TokenIndex,
        cursor: Cursor,
        keys: KeyOrder,
        jump_forward: bool,
    ) -> None:
        super().__init__(sampler, vocabulary, sampling, index)
        self._cursor = cursor
        self._keys = keys
        self._refused: bytes | None = None  # the model's latest token that was not allowed
        self._jump_forward = jump_forward
        self._predictor = LayoutPredictor(cursor.state)
        self._spellings: collections.deque[Spelling] = collections.deque()
        self._json = bytearray()  # the compact text of the value, or of the latest call
        self._num_calls = 0
        self._adjusted: list[str] = []  # for the next token's spelling
        self._has_text = False
        self._tag_probability = 1.0  # of as much of a call's tag as the prose ends with
        self.opening = self._complete([], 0)

    def most_tokens(self, max_tokens: int) -> int:
        return _LAYOUT_GROWTH * (max_tokens + 2)

    def spell(self, token: int) -> Spelling:
        return self._spellings.popleft()

    def ending(self) -> Spelling:
        """A reply that is only a number ends with nothing after it."""
        return self._spellings.popleft() if self._spellings else super().ending()

    def _draw(self, row: int) -> int:
        before, is_first = self._cursor, not self._has_text
        token = super()._draw(row)
        if before.mode is Mode.PROSE:
            self._weigh_prose(row, token, is_first)
        elif before.is_choice(self._vocabulary.piece(token)):
            self.confidence *= self._probability(row, token)
        return token

    def _weigh_prose(self, row: int, token: int, is_first: bool) -> None:
        """There are many right ways to word an answer, so the only choice in it is whether to call."""
        if self._cursor.mode is not Mode.PROSE:
            self.confidence *= self._tag_probability * self._probability(row, token)
        elif self._cursor.held:
            self._tag_probability *= self._probability(row, token)
        else:
            self._tag_probability = 1.0
            if is_first and (tag := self._tokens_for(_TAG)):
                self.confidence *= 1 - self._probability(row, tag[0])

    def _accept(self, token: int) -> bool:
        cursor = self._cursor
        if token in self._vocabulary.end_tokens:
            if cursor.can_end and cursor.mode is Mode.NUMBER:
                self._read(b" ")
            return cursor.can_end
        piece = self._vocabulary.piece(token)
        if self._needs_space and not piece[:1].isspace():
            return False
        if is_allowed := 0 < len(piece) == cursor.walk(piece)[1]:
            self._read(piece)
        return is_allowed

    @property
    def _steers(self) -> bool:
        return self._refused is not None

    @property
    def _needs_space(self) -> bool:
        """Straight after a colon a lone quote is unlikely, so `null` or a number would win by default."""
        cursor, allowed = self._cursor, self._cursor.state.next_bytes
        has_rivals = allowed >> QUOTE & 1 and allowed.bit_count() > 1
        return bool(
            self._steers and has_rivals and cursor.last == ord(":") and cursor.is_at_gap and not cursor.held
        )

    def _read(self, piece: bytes) -> None:
        """Moves past an allowed piece, and works out what it adds to the reply."""
        start = cursor = self._cursor
        text = bytearray()
        for byte in piece:
            after = cursor.step(byte)
            assert after
            added = b""
            if cursor.mode is Mode.NUMBER and after.mode is not Mode.NUMBER:
                added = cursor.numeral()
                if not is_same_number(cursor.held, added):
                    self._note_adjusted(len(self._json))
                cursor = cursor.past_number()
            if not (after.is_at_gap and after.held):
                self._predictor.learn(cursor, byte)
                added += b"" if after.mode is Mode.NUMBER else bytes((byte,))
            text += added
            self._json += added
            if not after.nesting and after.is_at_gap and self._json.endswith(_TAG):
                self._num_calls += 1
                self._json.clear()
            cursor = after
        self._cursor = cursor
        self._has_text |= bool(text.strip())
        # Compact text would not have needed this token: it is layout, with at most a quote or a bracket.
        is_layout = start.is_at_gap and len(text) < len(piece) and not text.strip(b'"{}[]')
        is_layout &= cursor.mode is not Mode.NUMBER and piece[:1] not in b'"{['
        self._spellings.append(Spelling(bytes(text), not is_layout, tuple(dict.fromkeys(self._adjusted))))
        self._adjusted.clear()

    def _note_adjusted(self, position: int) -> None:
        call = f"/tool_calls/{self._num_calls - 1}" if self._num_calls else ""
        self._adjusted.append(call + pointer_at_end(self._json[:position].decode()))

    def _note_cut_number(self, refused: bytes) -> None:
        """JSON cannot say 1,000, 1_000, 1/2 or 7:30, and their first part is not what was meant."""
        cursor = self._cursor
        if cursor.mode is Mode.NUMBER and refused.startswith((b"_", b"/", b":", b"-")):
            self._note_adjusted(len(self._json))
        elif (
            cursor.is_at_gap
            and not cursor.held
            and refused[:1].isdigit()
            and _NUMBER_AND_COMMA.search(self._json)
        ):
            self._note_adjusted(len(self._json) - 1)

    def _allowed(self, effort: int | None) -> Sequence[int] | None:
        cursor = self._cursor
        return self._index.allowed(cursor.state, effort, cursor)

    @property
    def _can_end(self) -> bool:
        return self._cursor.can_end

    def _replace(self, token: int, row: int) -> int:
        """Keeps as much as it can of what the model meant by the token that was refused."""
        cursor, piece = self._cursor, self._vocabulary.piece(token)
        self._refused = piece
        self._note_cut_number(piece)
        if rests := self._key_rests(cursor, b""):
            starts = [tokens[0] for rest in rests if (tokens := self._tokens_for(rest))]
            if starts:
                return self._draw_among(row, starts)
        if cursor.mode is Mode.STRING:
            # It meant the string to end there, so the string must not run on into other words.
            closed = piece[: piece.find(QUOTE) + 1]
            if closed and cursor.walk(closed)[0].is_at_gap:
                pieces = (
                    (other, self._vocabulary.piece(other)) for other in self._index.starting_with(closed)
                )
                if closers := [other for other, text in pieces if cursor.walk(text)[1] == len(text)]:
                    return self._draw_among(row, closers)
        # Left to itself, it would spell a word that it does not want one letter at a time.
        if (forced := self._steered_tokens()) and self._accept(forced[0]):
            return forced[0]
        return super()._replace(token, row)

    def _may_replace(self, token: int) -> bool:
        cursor, piece = self._cursor, self._vocabulary.piece(token)
        if cursor.mode is Mode.PROSE:
            # A model that is refused a call would otherwise write its markup in some other way.
            first = piece.lstrip()[:1]
            return first.isalpha() or not first.isascii() if piece else self._has_text
        if cursor.mode is Mode.NUMBER:
            # It meant the number to end, and another digit would make a different one.
            return cursor.held == b"-" or not piece or piece[0] not in NUMBER_BYTES
        if cursor.mode is Mode.OPENING:
            # It meant to write words, which is to answer rather than to call.
            return b"<" not in piece and cursor.walk(piece)[0].mode is not Mode.OPENING
        if self._needs_space:
            return piece[:1].isspace()
        if not (cursor.is_at_gap and piece[:1].isspace()):
            return True
        # Layout only if it meant some, and one run at most: it would put off what it does not want to write.
        return (self._refused or b"")[:1].isspace() and not (cursor.held and piece.isspace())

    def _key_rests(self, cursor: Cursor, added: bytes) -> list[bytes]:
        """`cursor` is where the reply would be after `added`."""
        if not cursor.is_in_key:
            return []
        return self._keys.rests(cursor.state, bytes(self._json + added).rpartition(b'"')[2])

    def _text_ahead(self, continuation: Callable[[Cursor], bytes]) -> bytes:
        """Wherever `continuation` stops at a key, this goes on with the one that the schema puts next."""
        cursor, text = self._cursor, b""
        while len(text) < LONGEST_JUMP:
            more = continuation(cursor)
            cursor, text = cursor.walk(more)[0], text + more
            if len(rests := self._key_rests(cursor, text)) != 1:
                break
            cursor, text = cursor.walk(rests[0])[0], text + rests[0]
        return text

    def _steered_tokens(self) -> list[int]:
        return self._whole_tokens(self._text_ahead(self._predictor.steered))

    def _whole_tokens(self, text: bytes) -> list[int]:
        """The model may prefer a token that runs on past `text`, so as a rule the last is left to it."""
        tokens, cursor = self._tokens_for(text), self._cursor.walk(text)[0]
        opens_key = cursor.is_in_key and text.endswith(b'"')
        return tokens if opens_key or (self._steers and text.endswith(b'":')) else tokens[:-1]

    def _forced_tokens(self) -> list[int]:
        cursor = self._cursor
        forced = b"" if cursor.mode in (Mode.NUMBER, Mode.PROSE) else cursor.state.forced()
        if cursor.mode is Mode.OPENING and forced.startswith(_TAG):
            return self._tokens_for(_TAG)
        if forced and cursor.walk(forced)[0].must_end and not self._needs_space:
            return self._tokens_for(forced)
        if self._steers:
            return self._steered_tokens()
        return self._whole_tokens(self._predictor.settled(cursor))

    def _complete(self, tokens: list[int], accepted: int) -> Pick:
        # A call that must be made is opened for the model, as it may have had something else in mind.
        while (self._jump_forward or not self._has_text) and len(tokens) <= LONGEST_JUMP:
            if not (forced := list(itertools.takewhile(self._accept, self._forced_tokens()))):
                break
            tokens += forced
        done = self._cursor.must_end
        likely = self._text_ahead(self._predictor.predict) if self._jump_forward and not done else b""
        return Pick(tokens, accepted, done, tuple(self._tokens_for(likely)))
