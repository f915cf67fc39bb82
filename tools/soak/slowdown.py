"""Makes a process as slow as a board's, by stopping it for most of the time."""

import os
import signal
import threading
import time

_RUN_SECONDS = 0.005


class Slowdown:
    """Lets `pid` run for one part in `factor`. It must be a child that is not waited for before `end`."""

    def __init__(self, pid: int, factor: int) -> None:
        self._pid = pid
        self._stopped_per_run = factor - 1
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._cycle, name="slowdown", daemon=True)
        self._thread.start()

    def end(self) -> None:
        """Leaves the process running."""
        self._ended.set()
        self._thread.join()

    def _cycle(self) -> None:
        owed, continued_at = 0.0, time.monotonic()
        while self._stopped_per_run and not self._ended.wait(_RUN_SECONDS):
            os.kill(self._pid, signal.SIGSTOP)
            stopped_at = time.monotonic()
            owed += (stopped_at - continued_at) * self._stopped_per_run
            # When this thread is late, the next few stops make up for it: one long one would be a stall.
            self._ended.wait(min(owed, 2 * _RUN_SECONDS * self._stopped_per_run))
            continued_at = time.monotonic()
            os.kill(self._pid, signal.SIGCONT)
            owed -= continued_at - stopped_at
