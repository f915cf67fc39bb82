"""Bounds the turns that are under way, by their number and by the memory that their requests hold."""

import contextlib
from collections.abc import Iterator

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.gateway.failures import Failure, busy

# 64, and an eighth as many again that only `interactive` turns may take.
MAX_TURNS = 72
_TURNS_BYTES = 8 * MIB
# A request up to this weight needs only a place, so that large ones cannot keep it out.
_LIGHT_BYTES = 128 * KIB
_BYTES_PER_CHARACTER = 4
_BYTES_PER_VALUE = 128
# Of 768 dimensions, which is as many as a model for a board has.
_BYTES_PER_VECTOR = 3 * KIB


def weigh(payload: bytearray, head_bytes: int) -> int:
    """About the most memory that a request takes once it is parsed. JSON can grow 25 times."""
    num_values = sum(map(payload.count, b",]}"))
    weight = _BYTES_PER_CHARACTER * (head_bytes + len(payload)) + _BYTES_PER_VALUE * num_values
    if weight > _TURNS_BYTES:
        raise Failure(413, "too_large", f"the body holds too many JSON values: about {num_values}")
    return weight


def with_vectors(weight: int, num_vectors: int) -> int:
    """The weight of a request together with its answer. The heaviest is still served, on its own."""
    return min(_TURNS_BYTES, weight + num_vectors * _BYTES_PER_VECTOR)


class Admission:
    def __init__(self, max_turns: int) -> None:
        self._max_turns = max_turns
        self._daemon_places = max_turns
        self._num_turns = 0
        self._held_bytes = 0

    def follow_daemon(self, places: int) -> None:
        """Keeps within the connections that the daemon allows one process."""
        self._daemon_places = max(1, places)

    @contextlib.contextmanager
    def place(self, weight: int, is_interactive: bool) -> Iterator[None]:
        places = min(self._max_turns, self._daemon_places)
        if self._num_turns >= places - (0 if is_interactive else places // 9):
            raise busy(f"{self._num_turns} turns are under way")
        room = _TURNS_BYTES + (_TURNS_BYTES // 4 if is_interactive else 0) - self._held_bytes
        if weight > max(_LIGHT_BYTES, room):
            raise busy("the requests that are under way leave no memory for one this large")
        self._num_turns += 1
        self._held_bytes += weight
        try:
            yield
        finally:
            self._num_turns -= 1
            self._held_bytes -= weight
