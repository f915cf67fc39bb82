"""How much one step may take on, given the engine's measured speed and the degradation level."""

# A step costs a fixed part, for reading the weights, and about this much more for each token.
_TOKEN_COST = 0.33
_STREAM_GAP_SECONDS = 0.15
_LONGEST_STEP_SECONDS = 2.0
_MIN_CHUNK = 8
_FAST_KERNEL_CHUNK = 64  # the engine's tiled attention needs this many tokens


def step_cost(tokens: int) -> float:
    return 1 + _TOKEN_COST * tokens


class Pace:
    def __init__(self, threads: int, batch_tokens: int, max_running: int) -> None:
        self._threads = threads
        self._max_running = max_running
        self.batch_tokens = batch_tokens
        self.level = 0
        self._unit_seconds = 0.0

    def record(self, tokens: int, seconds: float) -> None:
        unit = seconds / step_cost(tokens)
        self._unit_seconds += (unit - self._unit_seconds) * (0.2 if self._unit_seconds else 1)

    def seconds_for(self, tokens: int) -> float:
        return self._unit_seconds * step_cost(tokens)

    def chunk(self, someone_waits: bool) -> int:
        """The most tokens for a step that reads a prompt."""
        short = someone_waits or self.level >= 1
        seconds = _STREAM_GAP_SECONDS if short else _LONGEST_STEP_SECONDS
        tokens = int(seconds / (self._unit_seconds * _TOKEN_COST)) if self._unit_seconds else 0
        least = _MIN_CHUNK if short else _FAST_KERNEL_CHUNK
        most = self.batch_tokens // 4 if self.level >= 1 else self.batch_tokens
        return min(most, max(least, tokens // _MIN_CHUNK * _MIN_CHUNK))

    @property
    def background_divisor(self) -> int:
        """Background work gets one part of the engine's time in this many while it is passed over."""
        return 40 if self.level >= 2 else 10

    @property
    def max_running(self) -> int:
        return 1 if self.level >= 3 else self._max_running

    @property
    def threads(self) -> int:
        return max(1, self._threads // 2) if self.level >= 3 else self._threads
