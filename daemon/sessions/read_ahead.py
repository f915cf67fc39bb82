"""Uses idle time to compute what a session's next turn will need. It changes KV, never history."""

import asyncio
import contextlib

from llmuxd.daemon.scheduler.driver import Driver
from llmuxd.daemon.scheduler.job import Job, Listener, Rank
from llmuxd.daemon.sessions.history import History
from llmuxd.daemon.sessions.session import Session
from llmuxd.daemon.sessions.window import Window, Windows
from llmuxd.daemon.workers import TextWorkers
from llmuxd.protocol.errors import LlmuxdError

# A turn that follows sooner than this does better to read everything in one step.
_PAUSE_SECONDS = 0.01


class _Done(Listener):
    def __init__(self) -> None:
        self.event = asyncio.Event()

    def on_end(self, outcome: str | Exception) -> None:
        self.event.set()


class ReadAhead:
    def __init__(self, driver: Driver, workers: TextWorkers, windows: Windows) -> None:
        self._driver = driver
        self._workers = workers
        self._windows = windows
        self._stopped = False
        self._plans: dict[Session, asyncio.TimerHandle | asyncio.Task[None]] = {}
        self._jobs: dict[Session, Job] = {}

    def plan(self, session: Session, history: History, top_up: bool, next_turn_tokens: int) -> None:
        """`next_turn_tokens` is the room that the next turn is expected to need."""

        def start() -> None:
            self._plans[session] = asyncio.create_task(self._read(session, history, top_up, next_turn_tokens))

        self.cancel(session)
        if not self._stopped:
            self._plans[session] = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, start)

    def stop(self) -> None:
        self._stopped = True
        for session in list(self._plans):
            self.cancel(session)

    def cancel(self, session: Session) -> None:
        if plan := self._plans.pop(session, None):
            plan.cancel()
        if job := self._jobs.pop(session, None):
            # The step under way is left to finish, since the turn that has just come probably needs it.
            self._driver.cancel(job, interrupt=False)

    async def _read(self, session: Session, history: History, top_up: bool, next_turn_tokens: int) -> None:
        window = self._windows.of(session.settings)
        await self._compute(session, history, window, top_up=top_up, keeps=True)
        if (
            window.may_drop
            and len(history.turn_starts()) > 1
            and len(history.stem) + next_turn_tokens > window.tokens
        ):
            with contextlib.suppress(LlmuxdError):
                trimmed = await self._workers.run(None, window.trimmed, history)
                await self._compute(session, trimmed, window, top_up=False, keeps=False)
        del self._plans[session]

    async def _compute(
        self, session: Session, history: History, window: Window, top_up: bool, keeps: bool
    ) -> None:
        if not 0 < len(history.stem) < window.tokens:
            return
        rank = Rank.INTERACTIVE_READ_AHEAD if session.settings.priority == "interactive" else Rank.READ_AHEAD
        done = _Done()
        job = Job(session.uid, 0, rank, history.stem, len(history.stem), None, done, session.owner, keeps)
        job.top_up, job.system_length = top_up, history.system_length
        self._jobs[session] = job
        self._driver.submit(job)
        await done.event.wait()
        del self._jobs[session]
