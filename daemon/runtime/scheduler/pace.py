"""How much one step may take on, given the engine's measured speed and the degradation level."""

from llmuxd.daemon.common.origin import Rank

# A step costs a fixed part, for reading the weights, and about this much more for each token.
_TOKEN_COST = 0.33
_STREAM_GAP_SECONDS = 0.15
_LONGEST_STEP_SECONDS = 2.0
_MIN_CHUNK = 8
_MOST_RUN_ON = 3
BULK_TOKENS = 16  # from here on, a step's time is mostly that of its tokens
_HELD_BACK_SECONDS = 0.04
# The engine's fast attention works on tiles of this many tokens, and is not used for fewer. Its slow one
# takes as long over about a third of them.
TILE_TOKENS = 64


def step_cost(tokens: int) -> float:
    return 1 + _TOKEN_COST * tokens


def even_out(count: int, pending: int) -> int:
    """Shortens a prompt's last chunk but one, if that leaves the last a whole tile."""
    leaves_slow_tail = TILE_TOKENS // 3 < pending - count < TILE_TOKENS
    return pending - TILE_TOKENS if leaves_slow_tail and pending >= 2 * TILE_TOKENS else count


class Pace:
    def __init__(self, threads: int, batch_tokens: int, max_running: int) -> None:
        self.full_threads = threads
        self._max_running = max_running
        self.batch_tokens = batch_tokens
        self.level = 0
        self._unit_seconds = self._bulk_seconds = self._bulk_tokens = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        unit = seconds / step_cost(tokens)
        self._unit_seconds += (unit - self._unit_seconds) * (0.2 if self._unit_seconds else 1)
        if tokens >= BULK_TOKENS:
            self._bulk_seconds = 0.9 * self._bulk_seconds + seconds
            self._bulk_tokens = 0.9 * self._bulk_tokens + tokens

    def seconds_for(self, tokens: int) -> float:
        return self._unit_seconds * step_cost(tokens)

    def seconds_to_read(self, tokens: int) -> float:
        """What these tokens add to a prompt's time."""
        if not self._bulk_tokens:
            return self.seconds_for(tokens)
        return tokens * self._bulk_seconds / self._bulk_tokens

    def chunk(self, someone_waits: bool, urgent: bool = False) -> int:
        """The most tokens for a step that reads a prompt. An `urgent` one is not degraded."""
        is_strained = self.level >= 1 and not urgent
        short = someone_waits or is_strained
        seconds = _STREAM_GAP_SECONDS if short else _LONGEST_STEP_SECONDS
        tokens = int(seconds / (self._unit_seconds * _TOKEN_COST)) if self._unit_seconds else 0
        if short and (is_strained or tokens < TILE_TOKENS * 0.6):
            return min(TILE_TOKENS // 2, max(_MIN_CHUNK, tokens // _MIN_CHUNK * _MIN_CHUNK))
        return min(self.batch_tokens, max(1, tokens // TILE_TOKENS) * TILE_TOKENS)

    def run_on(self, watched: bool) -> int:
        """How many more tokens a lone stream may compute before any is reported."""
        if watched and self._unit_seconds:
            return min(_MOST_RUN_ON, int(_HELD_BACK_SECONDS / self.seconds_for(1)))
        return _MOST_RUN_ON

    def divisor(self, rank: Rank) -> int:
        """Work that is passed over gets one part of the engine's time for this many of its betters'."""
        if rank is Rank.NORMAL:
            return 5
        return 40 if self.level >= 2 else 10

    @property
    def max_running(self) -> int:
        return 1 if self.level >= 3 else self._max_running

    @property
    def threads(self) -> int:
        return max(1, self.full_threads // 2) if self.level >= 3 else self.full_threads
