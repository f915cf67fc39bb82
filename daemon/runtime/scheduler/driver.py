"""Turns the schedulers and the one engine thread in step with each other, on the event loop."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import NamedTuple

from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.runtime.engine.context import Context
from llmuxd.daemon.runtime.engine.step import (
    WARM_UP_TOKENS,
    Clear,
    Step,
    StepResult,
    require_warm,
    warm_up_step,
)
from llmuxd.daemon.runtime.engine.thread import EngineThread
from llmuxd.daemon.runtime.scheduler.cpu_policy import CpuPolicy
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.scheduler.model_shares import ModelShares
from llmuxd.daemon.runtime.scheduler.scheduler import Mode, Scheduler

# An idle engine waits for turns on their way for this share of a one-token step, and at least this long.
_COLLECT_SHARE = 0.25
_COLLECT_SECONDS = 0.003
_DISK_RETRY_SECONDS = 0.02
# A step is stalled once it has taken this many times its estimate, and at least this long.
_STALL_FACTOR = 20
_STALL_SECONDS = 5.0
# Unless it is computing on this share of a core: its niceness leaves it little beside busy programs.
_LEAST_CPU_SHARE = 0.01


def is_stalled(estimate: float, seconds: float, cpu_seconds: float) -> bool:
    allowed = max(_STALL_SECONDS, _STALL_FACTOR * estimate)
    return seconds > allowed and not _LEAST_CPU_SHARE * seconds <= cpu_seconds <= allowed


class _Running(NamedTuple):
    scheduler: Scheduler
    context: Context
    started: float
    engine_cpu_seconds: float  # when it started


class Driver:
    def __init__(self, engine: EngineThread, cpu: CpuPolicy, activity: asyncio.Event) -> None:
        """It sets `activity` whenever a step starts."""
        self._engine = engine
        self.cpu = cpu
        self._activity = activity
        self._loop = asyncio.get_running_loop()
        self.state = "idle"
        self._contexts: dict[Scheduler, Context] = {}
        self._spared: Scheduler | None = None
        self._shares = ModelShares()
        self._running: _Running | None = None
        self._step_ended = asyncio.Event()
        self._next_plan: asyncio.Handle | None = None
        self._arriving = 0

    async def warm_up(self, scheduler: Scheduler, context: Context) -> None:
        """Starts the engine's threads and gives a model's pace its first measurement."""
        done: asyncio.Future[StepResult] = self._loop.create_future()
        self.cpu.hurry()
        self._engine.start(context, warm_up_step(scheduler.pace.threads), done.set_result)
        require_warm(result := await done)
        scheduler.pace.record(WARM_UP_TOKENS, result.seconds)
        scheduler.cache.pool.ops.append(Clear())

    def attach(self, scheduler: Scheduler, context: Context) -> None:
        self._contexts[scheduler] = context
        self.wake()

    def detach(self, scheduler: Scheduler) -> None:
        self._contexts.pop(scheduler, None)

    @property
    def schedulers(self) -> list[Scheduler]:
        """Those that have a context."""
        return list(self._contexts)

    @contextlib.asynccontextmanager
    async def sparing(self, scheduler: Scheduler) -> AsyncIterator[None]:
        """Within it, the engine does not touch this scheduler's context."""
        self._spared = scheduler
        try:
            while self.runs(scheduler):
                self.cpu.hurry()
                self._step_ended.clear()
                await self._step_ended.wait()
            yield
        finally:
            self._spared = None
            self.wake()

    def runs(self, scheduler: Scheduler) -> bool:
        return self._running is not None and self._running.scheduler is scheduler

    def cut_short(self, scheduler: Scheduler) -> None:
        """Ends the running step as soon as it can be, if it is this scheduler's."""
        if self._running and self.runs(scheduler):
            self._running.context.needed_back = True
            if scheduler.cache.pool.policy.can_undo:
                self._running.context.set_interrupted(True)
            self.cpu.hurry()

    def announce(self, arriving: bool) -> None:
        """While a turn is being prepared, a batch that is about to start may briefly wait for it."""
        if arriving and not (self._arriving or self._running):
            self.cpu.end_idleness()
        self._arriving += 1 if arriving else -1

    def submit(self, scheduler: Scheduler, job: Job) -> None:
        interrupts = scheduler.submit(job)
        if scheduler not in self._contexts or scheduler.mode is not Mode.SERVING:
            return
        if running := self._running:
            running.context.needed_back = True
            if running.scheduler is not scheduler:
                interrupts = running.scheduler.yields_to(job.rank)
            if interrupts:
                running.context.set_interrupted(True)
            if interrupts or job.rank is Rank.INTERACTIVE:
                self.cpu.hurry()
        elif job.rank is Rank.INTERACTIVE or not self._arriving:
            self._plan_later(0)
        elif self.state == "idle":
            self._plan_later(max(_COLLECT_SECONDS, _COLLECT_SHARE * scheduler.pace.seconds_for(1)))
            self.state = "collecting"

    def cancel(self, scheduler: Scheduler, job: Job, interrupt: bool = True) -> None:
        if scheduler.cancel(job) and interrupt and self._running and self.runs(scheduler):
            self._running.context.set_interrupted(True)
            self.cpu.hurry()
        self.wake()

    def wake(self) -> None:
        """Something has changed that may give the engine work."""
        if self.state == "idle":
            self._plan_later(0)
        elif self._cap_could_delay_interactive:
            self.cpu.hurry()

    @property
    def _cap_could_delay_interactive(self) -> bool:
        return self.cpu.is_capped and any(scheduler.has_interactive for scheduler in self._contexts)

    @property
    def stalled(self) -> bool:
        if self._running is None:
            return False
        pace = self._running.scheduler.pace
        return is_stalled(
            pace.seconds_for(pace.batch_tokens),
            self._loop.time() - self.cpu.running_since,
            self._engine.cpu_seconds() - self._running.engine_cpu_seconds,
        )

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
        contexts, pause = self._contexts, self.cpu.pause
        schedulers, shared = self._shares.order(contexts) if len(contexts) > 1 else (contexts, False)
        for scheduler in schedulers:
            if scheduler is not self._spared and (step := scheduler.plan(shared, interactive_only=pause > 0)):
                self._start(scheduler, step)
                return
        self.state = "idle"
        if any(scheduler.waits_for_disk for scheduler in contexts):
            self._plan_later(_DISK_RETRY_SECONDS)
        elif pause and any(scheduler.jobs for scheduler in contexts):
            self._plan_later(pause)

    def _start(self, scheduler: Scheduler, step: Step) -> None:
        context, holds_up = self._contexts[scheduler], self._cap_could_delay_interactive
        self.cpu.begin(step, scheduler.pace, holds_up and scheduler.runs_interactive, holds_up)
        self.state = "running"
        self._running = _Running(scheduler, context, self._loop.time(), self._engine.cpu_seconds())
        self._engine.start(context, step, self._on_result)
        self._activity.set()

    def _on_result(self, result: StepResult) -> None:
        assert self._running
        scheduler, _, started, _ = self._running
        self.state, self._running = "cleanup", None
        self._step_ended.set()
        paused_seconds = self.cpu.end(result)
        self._shares.record(scheduler, self._loop.time() - started - paused_seconds)
        scheduler.apply(result, paused_seconds)
        self._plan()
