"""An operation that uses the engine, and so can be aborted, time out, stream and be paused."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from llmuxd.daemon.common.origin import Origin, Rank
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.conversation.operation import Answer, Caller, Operation, Result
from llmuxd.daemon.conversation.states import StateMachine, TurnState
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.runtime.scheduler.job import Job, Listener
from llmuxd.protocol.errors import Code, LlmuxdError


@dataclass(frozen=True)
class Delivery:
    """When and how a turn's result is wanted."""

    rank: Rank
    timeout_ms: float | None = None
    stream: int | None = None
    notify: bool = True

    @property
    def is_streamed(self) -> bool:
        return self.stream is not None and self.notify


@dataclass(slots=True)
class Moments:
    arrived: float
    admitted: float | None = None
    restored: float | None = None
    first_token: float | None = None
    latest_token: float | None = None


@dataclass(slots=True)
class Progress:
    """What the turn has produced so far."""

    text: str = ""
    tokens: Tokens = field(default_factory=make_tokens)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    restored_tokens: int = 0


class Turn(Operation):
    def __init__(
        self,
        caller: Caller,
        driver: Driver,
        delivery: Delivery,
        charge: Charge,
        work: Callable[["Turn"], Awaitable[Result]],
    ) -> None:
        super().__init__(caller, lambda: work(self))
        self._driver = driver
        self.delivery = delivery
        self.origin = Origin(caller.client, delivery.rank)
        self.charge = charge
        self.clock = asyncio.get_running_loop().time
        self.moments = Moments(self.clock())
        self.progress = Progress()
        self.states = StateMachine()
        self.aborted_extras: Result = {}
        self.adds_to_history = False
        self._jobs: set[Job] = set()
        self._interruption: LlmuxdError | None = None
        self._interrupted = self._announced = False
        self._deadline = None
        if delivery.timeout_ms is not None:
            self._deadline = asyncio.get_running_loop().call_later(delivery.timeout_ms / 1000, self._time_out)

    def begin(self) -> None:
        self.states.move(TurnState.QUEUED)
        self._announced = True
        self._driver.announce()
        super().begin()

    def _withdraw_announcement(self) -> None:
        if self._announced:
            self._announced = False
            self._driver.arrived()

    def abort(self, error: LlmuxdError | None = None) -> bool:
        """Ends the turn as `aborted`, or with `error`. False if it is too late."""
        if self._interrupted or self.answer is not None:
            return False
        if self._task is None:
            self._interrupted, self._interruption = True, error
            self._finish(self._interrupted_answer())
            return True
        if self._task.done() or not self.states.can_move(TurnState.ABORTING):
            return False
        self._interrupted, self._interruption = True, error
        self.states.move(TurnState.ABORTING)
        self._cancel_jobs()
        self._task.cancel()
        return True

    def refuse(self, error: LlmuxdError) -> None:
        self.abort(error)

    def _time_out(self) -> None:
        limit = self.delivery.timeout_ms
        self.abort(LlmuxdError(Code.TIMEOUT, f"the turn took more than {limit:g} ms", limit=limit))

    def set_paused(self, paused: bool) -> None:
        for job in self._jobs:
            job.paused = paused
        self._driver.wake()

    async def compute(self, job: Job, listener: "JobListener") -> str:
        """Runs a job to its end, and returns "stop" or "length"."""
        job.listener, job.paused = listener, self.caller.congested
        self._jobs.add(job)
        self._withdraw_announcement()
        try:
            self._driver.submit(job)
            return await listener.ended
        finally:
            self._jobs.discard(job)
            self._driver.cancel(job)
            job.listener = Listener()

    def _cancel_jobs(self) -> None:
        for job in self._jobs:
            self._driver.cancel(job)

    def notify(self, event: str, **fields: Any) -> None:
        if self.delivery.is_streamed:
            self.caller.notify(event, {"stream": self.delivery.stream, **fields})

    def say(self, text: str) -> None:
        if text:
            self.progress.text += text
            self.notify("token", text=text)

    def reply(self, finish: str) -> Result:
        progress, moments, now = self.progress, self.moments, self.clock()
        admitted = moments.admitted or now
        restored = moments.restored or now
        first_token = moments.first_token or now
        timing = {
            "queue_ms": admitted - moments.arrived,
            "restore_ms": restored - admitted,
            "prefill_ms": max(0.0, first_token - restored),
            "first_token_ms": first_token - moments.arrived,
            "total_ms": now - moments.arrived,
        }
        return {
            "text": progress.text,
            "finish": finish,
            "tool_calls": [],
            "adjusted": [],
            "dropped_turns": 0,
            "usage": {
                "prompt_tokens": progress.prompt_tokens,
                "cached_tokens": progress.cached_tokens,
                "completion_tokens": len(progress.tokens),
            },
            "timing": {name: round(seconds * 1000, 3) for name, seconds in timing.items()},
        }

    def _interrupted_answer(self) -> Answer:
        if self._interruption is None:
            return self.reply("aborted") | self.aborted_extras
        error = self._interruption
        return LlmuxdError(error.code, error.message, **error.details, text=self.progress.text)

    def _on_done(self, task: "asyncio.Future[Result]") -> None:
        if task.cancelled():
            self._finish(self._interrupted_answer())
        else:
            super()._on_done(task)

    def _finish(self, answer: Answer) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._withdraw_announcement()
        self._cancel_jobs()
        self.charge.resize(0)
        if self.begun:
            done = TurnState.ABORTED if self._interrupted else TurnState.COMPLETED
            self.states.move(TurnState.ERROR if isinstance(answer, LlmuxdError) else done)
        super()._finish(answer)


class JobListener(Listener):
    """Carries a job's progress into its turn's state, timing and notifications."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def on_admitted(self) -> None:
        if self.turn.moments.admitted is None:
            self.turn.moments.admitted = self.turn.clock()
            self.turn.states.move(TurnState.STARTING)

    def on_restored(self) -> None:
        if self.turn.moments.restored is None:
            self.turn.moments.restored = self.turn.clock()
            self.turn.states.move(TurnState.RUNNING)

    def on_progress(self, done: int, total: int) -> None:
        self.turn.notify("progress", done=done, total=total)

    def on_end(self, outcome: str | Exception) -> None:
        if self.ended.done():
            return
        if isinstance(outcome, str):
            self.ended.set_result(outcome)
        else:
            self.ended.set_exception(outcome)
