"""Turns the scheduler and the engine thread in step with each other, on the event loop."""

import asyncio
from collections.abc import Callable

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.runtime.engine.step import Feed, Outcome, Step, StepResult
from llmuxd.daemon.runtime.engine.thread import EngineThread
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.scheduler import Scheduler

_WARM_UP_TOKENS = 8
# An idle engine waits for turns on their way for this share of a one-token step, and at least this long.
_COLLECT_SHARE = 0.25
_COLLECT_SECONDS = 0.003
_DISK_RETRY_SECONDS = 0.02
# A step is stalled once it has taken this many times its estimate, and at least this long.
_STALL_FACTOR = 20
_STALL_SECONDS = 5.0


class Driver:
    def __init__(self, scheduler: Scheduler, engine: EngineThread) -> None:
        self.scheduler = scheduler
        self._engine = engine
        self.on_busy: Callable[[], None] = lambda: None
        self._loop = asyncio.get_running_loop()
        self.state = "idle"
        self._next_plan: asyncio.Handle | None = None
        self._step_started = 0.0
        self._arriving = 0

    async def warm_up(self) -> None:
        """Starts the engine's threads and gives the pace its first measurement."""
        feed = Feed(0, 0, make_tokens([0] * _WARM_UP_TOKENS), make_tokens(), None)
        done: asyncio.Future[StepResult] = self._loop.create_future()
        self._engine.start(Step([], [feed], self.scheduler.pace.threads), done.set_result)
        result = await done
        if result.outcome is not Outcome.COMPUTED:
            raise StartupError(f"the engine cannot run this model: {result.reason}")
        self.scheduler.pace.record(_WARM_UP_TOKENS, result.seconds)
        self.scheduler.cache.clear()

    def announce(self) -> None:
        """A turn is being prepared, so a batch that is about to start may briefly wait for it."""
        self._arriving += 1

    def arrived(self) -> None:
        self._arriving -= 1

    def submit(self, job: Job) -> None:
        if self.scheduler.submit(job):
            self._engine.interrupt()
        if self.state == "running":
            self._engine.call_back()
            return
        if job.rank is Rank.INTERACTIVE or not self._arriving:
            self._plan_later(0)
        elif self.state == "idle":
            self._plan_later(max(_COLLECT_SECONDS, _COLLECT_SHARE * self.scheduler.pace.seconds_for(1)))
            self.state = "collecting"

    def cancel(self, job: Job, interrupt: bool = True) -> None:
        if self.scheduler.cancel(job) and interrupt:
            self._engine.interrupt()
        self.wake()

    def wake(self) -> None:
        """Something has changed that may give the engine work."""
        if self.state == "idle":
            self._plan_later(0)

    @property
    def stalled(self) -> bool:
        pace = self.scheduler.pace
        allowed = max(_STALL_SECONDS, _STALL_FACTOR * pace.seconds_for(pace.batch_tokens))
        return self.state == "running" and self._loop.time() - self._step_started > allowed

    def _plan_later(self, delay: float) -> None:
        if self._next_plan:
            self._next_plan.cancel()
        self._next_plan = (
            self._loop.call_later(delay, self._plan) if delay else self._loop.call_soon(self._plan)
        )

    def _plan(self) -> None:
        if self._next_plan:
            self._next_plan.cancel()
            self._next_plan = None
        self.state = "cleanup"
        if step := self.scheduler.plan():
            self.state = "running"
            self._step_started = self._loop.time()
            self._engine.start(step, self._on_result)
            self.on_busy()
        else:
            self.state = "idle"
            if self.scheduler.waits_for_disk:
                self._plan_later(_DISK_RETRY_SECONDS)

    def _on_result(self, result: StepResult) -> None:
        self.state = "cleanup"
        self.scheduler.apply(result)
        self._plan()
