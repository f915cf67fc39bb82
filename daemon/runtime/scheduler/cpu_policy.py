"""How the driver shares the CPU: each step's thread count, and the pauses for `cpu_percent`."""

import os
import threading
import time

from llmuxd.board.cpu import read_cpu_times, runnable_elsewhere
from llmuxd.daemon.runtime.engine.step import Step, StepResult
from llmuxd.daemon.runtime.scheduler.cpu_cap import CpuCap
from llmuxd.daemon.runtime.scheduler.free_cores import FreeCores
from llmuxd.daemon.runtime.scheduler.pace import BULK_TOKENS, Pace
from llmuxd.daemon.runtime.scheduler.thread_tuner import ThreadTuner

# A longer capped step is paused after each such slice of CPU time. Shorter chunks of a prompt would do
# instead, but those are read at half the speed.
_SLICE_SECONDS = 0.04


class CpuPolicy:
    """`begin` and `end` enclose every step. In between, the cap is the engine thread's to call."""

    def __init__(self, cpu_percent: int | None) -> None:
        cores = len(os.sched_getaffinity(0))
        clocks = (time.monotonic, time.process_time)
        self._tuner = ThreadTuner(FreeCores(read_cpu_times, runnable_elsewhere, *clocks), *clocks)
        self._cap = CpuCap(cpu_percent, *clocks) if cpu_percent and cpu_percent < 100 * cores else None
        self._hurried = threading.Event()
        self._is_exempt = False
        self._slice_seconds = self._paused_seconds = 0.0
        self.running_since = 0.0  # the start of the step, or the end of its latest pause

    @property
    def threads(self) -> int | None:
        """The count in use, or None before the first step."""
        return self._tuner.threads

    @property
    def is_capped(self) -> bool:
        return self._cap is not None

    @property
    def pause(self) -> float:
        """Seconds for which only interactive turns may run."""
        return self._cap.pause if self._cap else 0.0

    def end_idleness(self) -> None:
        if self._cap:
            self._cap.end_idleness()

    def begin(self, step: Step, pace: Pace, is_exempt: bool, holds_up_interactive: bool) -> None:
        """Lowers the step's thread count as needed, and has it paused if it is capped and long."""
        self._is_exempt, self._paused_seconds, self.running_since = is_exempt, 0.0, time.monotonic()
        if self._cap:
            self._cap.begin_step()
        if not (tokens := sum(len(feed.tokens) + len(feed.guesses) for feed in step.feeds)):
            return
        cap = None if holds_up_interactive else self._cap
        # A prompt gains from every thread, and an interactive turn may have to wait for its chunk to end.
        most = min(step.threads, cap.threads) if cap and tokens < BULK_TOKENS else step.threads
        step.threads = self._tuner.choose(pace, tokens, most)
        self._slice_seconds = _SLICE_SECONDS / step.threads
        if cap:
            step.feeds[0] = step.feeds[0]._replace(run_on=0)
        if cap and pace.seconds_for(tokens) > 2 * self._slice_seconds:
            self._hurried.clear()
            step.between_nodes = self._pause_when_due

    def _pause_when_due(self) -> None:
        """On the engine thread, which sleeps here."""
        now = time.monotonic()
        if self._cap and now - self.running_since > self._slice_seconds and not self._hurried.is_set():
            self._cap.end_step(is_exempt=False)
            pause = self._cap.pause
            self.running_since = now + pause
            self._hurried.wait(pause)
            self._cap.begin_step()
            self.running_since = time.monotonic()
            self._paused_seconds += self.running_since - now

    def hurry(self) -> None:
        """Lets the running step end without more pauses. The next one waits for longer instead."""
        self._hurried.set()

    def end(self, result: StepResult) -> float:
        """Takes the step's pauses out of its time, and returns them."""
        if self._cap:
            self._cap.end_step(self._is_exempt)
        result.seconds = max(0.0, result.seconds - self._paused_seconds)
        self._tuner.record(0.0 if self._paused_seconds else result.seconds)
        return self._paused_seconds
