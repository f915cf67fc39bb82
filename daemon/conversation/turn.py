"""An operation that uses the engine, and so can be aborted, time out, stream and be paused."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from llmuxd.daemon.common.origin import Origin, Rank
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.conversation.operation import Answer, Caller, Operation, OperationQueue, Result
from llmuxd.daemon.conversation.states import StateMachine, TurnState
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.scheduler.job import Job, Listener
from llmuxd.daemon.storage.history import Message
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


@dataclass(frozen=True, slots=True)
class Exchange:
    """A chat turn's question and its reply so far, which is what `keep_chars` needs of it."""

    stream: int | None
    turn_id: str | int | None
    asked: tuple[Message, ...]
    progress: Progress = field(default_factory=Progress)
    committed: bool = False

    @property
    def weight(self) -> int:
        asked = 0 if self.committed else sum(message.weight for message in self.asked)
        return asked + weigh(self.progress.text) + 4 * len(self.progress.tokens)


class TurnHost(Protocol):
    """What a turn needs of the queue that took it in."""

    def charge(self, origin: Origin) -> Charge: ...

    def announce(self, arriving: bool) -> None: ...

    def leave(self, turn: Turn, answer: Answer) -> None: ...


class Turn(Operation):
    def __init__(
        self,
        caller: Caller,
        delivery: Delivery,
        work: Callable[[Turn], Awaitable[Result]],
        session: OperationQueue | None,
        exchange: Exchange | None,
        host: TurnHost,
    ) -> None:
        super().__init__(lambda: self._begin(work), session)
        self.caller = caller
        self.delivery = delivery
        self.exchange = exchange
        self._host = host
        self.origin = Origin(caller.client, delivery.rank)
        self.charge = host.charge(self.origin)
        self.clock = asyncio.get_running_loop().time
        self.moments = Moments(self.clock())
        self.progress = exchange.progress if exchange else Progress()
        self._states = StateMachine(TurnState.QUEUED)
        self._aborted_extras: Result = {}
        self._jobs: dict[Job, ModelRuntime] = {}
        self._is_announced = False
        self._deadline = None
        if delivery.timeout_ms is not None:
            self._deadline = asyncio.get_running_loop().call_later(delivery.timeout_ms / 1000, self._time_out)

    async def _begin(self, work: Callable[[Turn], Awaitable[Result]]) -> Result:
        self._announce(True)
        return await work(self)

    def _announce(self, arriving: bool) -> None:
        if arriving != self._is_announced:
            self._is_announced = arriving
            self._host.announce(arriving)

    @property
    def state(self) -> TurnState:
        return self._states.state

    def move(self, state: TurnState) -> None:
        self._states.move(state)

    def if_aborted(self, **fields: Any) -> None:
        """Adds to the reply that it would then have."""
        self._aborted_extras = fields

    def abort(self, error: LlmuxdError | None = None) -> bool:
        """Ends the turn as `aborted`, or with `error`. False if it is too late."""
        if not self._states.can_move(TurnState.ABORTING):
            return False
        self.move(TurnState.ABORTING)
        # At once, since its task would get to it only after whatever else the loop has to do.
        self._cancel_jobs()
        self._interrupt(error)
        return True

    def refuse(self, error: LlmuxdError) -> None:
        self.abort(error)

    def _time_out(self) -> None:
        limit = self.delivery.timeout_ms
        self.abort(LlmuxdError(Code.TIMEOUT, f"the turn took more than {limit:g} ms", limit=limit))

    def set_paused(self, paused: bool) -> None:
        for job, runtime in self._jobs.items():
            runtime.set_paused(job, paused)

    async def compute(self, runtime: ModelRuntime, job: Job, listener: JobListener) -> str:
        """Runs a job to its end, and returns "stop" or "length"."""
        job.listener, job.paused, job.arrived = listener, self.caller.congested, self.moments.arrived
        self._jobs[job] = runtime
        self._announce(False)
        try:
            runtime.submit(job)
            return await listener.ended
        finally:
            del self._jobs[job]
            runtime.cancel(job)
            job.listener = Listener()

    def _cancel_jobs(self) -> None:
        for job, runtime in self._jobs.items():
            runtime.cancel(job)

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
            "confidence": None,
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
            return self.reply("aborted") | self._aborted_extras
        error = self._interruption
        return LlmuxdError(error.code, error.message, **error.details, text=self.progress.text)

    def _release(self, answer: Answer) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._announce(False)
        self._cancel_jobs()
        self.charge.resize(0)
        done = TurnState.ABORTED if self.is_interrupted else TurnState.COMPLETED
        self.move(TurnState.ERROR if isinstance(answer, LlmuxdError) else done)
        self._host.leave(self, answer)
        super()._release(answer)


class JobListener(Listener):
    """Carries a job's progress into its turn's state, timing and notifications."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def on_admitted(self) -> None:
        if self.turn.moments.admitted is None:
            self.turn.moments.admitted = self.turn.clock()
            self.turn.move(TurnState.STARTING)

    def on_restored(self) -> None:
        if self.turn.moments.restored is None:
            self.turn.moments.restored = self.turn.clock()
            self.turn.move(TurnState.RUNNING)

    def on_progress(self, done: int, total: int) -> None:
        self.turn.notify("progress", done=done, total=total)

    def on_end(self, outcome: str | Exception) -> None:
        if self.ended.done():
            return
        if isinstance(outcome, str):
            self.ended.set_result(outcome)
        else:
            self.ended.set_exception(outcome)
