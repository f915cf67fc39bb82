"""Session ids that rise across restarts without trusting the wall clock."""

import time

from llmuxd.daemon.storage.state_dir import StoredCounters

# Each start takes the next range, so one write covers a billion sessions and 2^53 lasts nine million starts.
_RANGE = 10**9
_COUNTER = "next_session_range"


class SessionIds:
    def __init__(self, counters: StoredCounters, highest_stored: int) -> None:
        self._counters = counters
        self._next = self._end = max(
            counters.get(_COUNTER) or 0, highest_stored // _RANGE * _RANGE + _RANGE * bool(highest_stored)
        )
        if counters.were_lost or not self._reserve():
            # The clock is all that can tell this run from the earlier ones.
            now = time.time_ns() // 1000 % 2**52
            self._next = self._end = max(now, self._next + now % _RANGE)
            self._reserve()

    def _reserve(self) -> bool:
        self._end += _RANGE
        return self._counters.set(_COUNTER, self._end)

    def take(self) -> int:
        self._next += 1
        if self._next >= self._end:
            self._reserve()
        return self._next
