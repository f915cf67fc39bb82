"""Decides how far to degrade under heat or missed first-text times."""

from collections import deque
from collections.abc import Callable
from enum import IntEnum

from llmuxd.board.survey import Strain

MAX_LEVEL = 3
LOW_SCORE = 40

# A step gets this long to take effect before the next.
RAISE_AFTER_S = 10.0

# For sensors that name no trip point: the junction limit of commercial-grade Zynq parts.
DEFAULT_TRIP_C = 85.0
HOT_MARGIN_C = 5.0
COOL_MARGIN_C = 10.0

JUDGED_TURNS = 6
MISSES_TO_DEGRADE = 3
MISS_LIFETIME_S = 60.0


class Severity(IntEnum):
    CALM = 0
    NEAR = 1  # between the threshold that raises the level and the one that clears it
    OVER = 2


# Near a threshold recovery is slow rather than never: other programs may keep a board warm for good.
RECOVER_AFTER_S = {Severity.CALM: 15.0, Severity.NEAR: 120.0}


class Governor:
    def __init__(self, clock: Callable[[], float], first_text_target_ms: int | None) -> None:
        self.level = 0
        self.cause: str | None = None
        self._clock = clock
        self._target_ms = first_text_target_ms
        self._first_texts: deque[tuple[float, bool]] = deque(maxlen=JUDGED_TURNS)
        self._raised_at = float("-inf")
        self._eased_at = self._updated_at = clock()

    def record_first_text(self, seconds: float) -> None:
        if self._target_ms:
            self._first_texts.append((self._clock(), seconds * 1000 > self._target_ms))

    def update(self, strain: Strain) -> None:
        now = self._clock()
        loads = {"heat": _heat(strain), "latency": self._latency(now)}
        cause = max(loads, key=loads.__getitem__)
        if loads[cause] is Severity.OVER:
            self._degrade(now, cause)
        else:
            self._recover(now, RECOVER_AFTER_S[loads[cause]])
        self._updated_at = now

    def _degrade(self, now: float, cause: str) -> None:
        self._eased_at = now
        if self.level == 0 or now - self._raised_at >= RAISE_AFTER_S:
            self.level = min(self.level + 1, MAX_LEVEL)
            self._raised_at = now
            # Only turns served at the new level may argue for the next.
            self._first_texts.clear()
        self.cause = cause

    def _recover(self, now: float, step_s: float) -> None:
        if now - self._eased_at < step_s:
            return
        # Several steps only if that much time passed unobserved, as on an idle daemon.
        steps = max(1, int((now - self._updated_at) // step_s))
        self.level = max(self.level - steps, 0)
        self._eased_at = now
        if self.level == 0:
            self.cause = None

    def _latency(self, now: float) -> Severity:
        misses = sum(missed for at, missed in self._first_texts if now - at < MISS_LIFETIME_S)
        return _load(over=misses >= MISSES_TO_DEGRADE, near=misses > 0)


def _load(over: bool | None, near: bool) -> Severity:
    return Severity.OVER if over else Severity.NEAR if near else Severity.CALM


def _heat(strain: Strain) -> Severity:
    if strain.temperature_c is None:
        return _load(over=strain.throttled, near=False)
    margin = (strain.trip_c or DEFAULT_TRIP_C) - strain.temperature_c
    return _load(over=strain.throttled or margin <= HOT_MARGIN_C, near=margin <= COOL_MARGIN_C)


def health_score(available_share: float, fragmentation: float, allocation_blocks: float, waiting: int) -> int:
    """0 to 100. No one figure takes it below LOW_SCORE: a full pool with nobody waiting is only well used.

    `allocation_blocks` is the wait for an allocation, over what a block is worth waiting for.
    """
    penalty = (
        40 * _ramp(1 - available_share, 0.5, 1.0)
        + 20 * _ramp(fragmentation, 0.1, 0.4)
        + 10 * _ramp(allocation_blocks, 0.05, 1)
        + 30 * _ramp(waiting, 0, 16)
    )
    return round(100 - penalty)


def _ramp(value: float, harmless: float, worst: float) -> float:
    return min(max((value - harmless) / (worst - harmless), 0.0), 1.0)
