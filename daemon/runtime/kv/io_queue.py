"""The work given to one storage thread, timed, so that policies know what waiting for it would cost."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any

# Runs a function on a storage thread, in order, then gives its result or error to a callback on the loop.
RunIo = Callable[[Callable[[], Any], Callable[[Any], None]], None]

_SAMPLES = 15
_LEAST_SAMPLES = 3
# Work is stalled once it has taken this many times the usual, and longer than flash pauses to erase.
_STALL_FACTOR = 20
_STALL_SECONDS = 3.0


class IoQueue:
    def __init__(self, run: RunIo, clock: Callable[[], float], sample_lifetime: float = math.inf) -> None:
        self._sample_lifetime = sample_lifetime
        self._run = run
        self._clock = clock
        self._samples: deque[float] = deque(maxlen=_SAMPLES)
        self._moved_at = self._sampled_at = self._block_since = clock()
        self._blocks_pending = self.pending = 0
        self.given_up = False  # on the work under way; nobody else should wait for it

    def submit(
        self, work: Callable[[], Any], callback: Callable[[Any], None], is_block: bool = False
    ) -> None:
        """`is_block` marks the reading or writing of a block, as against housekeeping."""

        def finish(result: Any) -> None:
            now = self._clock()
            if is_block:
                self._blocks_pending -= 1
                self._block_since = now
                if not self.given_up:
                    self._samples.append(now - self._moved_at)
                    self._sampled_at = now
            self.pending -= 1
            self._moved_at, self.given_up = now, False
            callback(result)

        if not self.pending:
            self._moved_at = self._clock()
        if not self._blocks_pending:
            self._block_since = self._clock()
        self.pending += 1
        self._blocks_pending += is_block
        self._run(work, finish)

    @property
    def block_seconds(self) -> float:
        """What a block has lately taken, or 0 if that is not known."""
        if self._clock() - self._sampled_at > self._sample_lifetime:
            self._samples.clear()
        samples = sorted(self._samples)  # `statistics` is a large import
        return samples[len(samples) // 2] if len(samples) >= _LEAST_SAMPLES else 0.0

    @property
    def waited(self) -> float:
        """For how long the next block has been awaited, or else the next piece of housekeeping."""
        if not self.pending:
            return 0.0
        return self._clock() - (self._block_since if self._blocks_pending else self._moved_at)

    @property
    def stalled(self) -> bool:
        if not self.pending:
            return False
        allowed = max(_STALL_SECONDS, _STALL_FACTOR * self.block_seconds)
        return self.given_up or self._clock() - self._moved_at > allowed
