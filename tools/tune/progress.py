"""How far a long step has come, and the time that it has left."""

import sys
import time

from llmuxd.tools.ctl.output import can_draw

_LOG_SECONDS = 20


def _clock(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))


class Progress:
    """A terminal gets one line that changes, and a log a new line now and then."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._started = self._shown = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def show(self, done: int, total: int, remark: str = "") -> None:
        is_over = done == total
        left = self.seconds * (total - done) / done
        timing = f"took {_clock(self.seconds)}" if is_over else f"{_clock(left)} left"
        line = f"{self._title}: {done / total:.0%}, {timing}{remark}"
        if can_draw(sys.stderr):
            print(f"\r{line}\x1b[K", end="\n" * is_over, file=sys.stderr, flush=True)
        elif is_over or time.monotonic() - self._shown >= _LOG_SECONDS:
            self._shown = time.monotonic()
            print(line, file=sys.stderr)
