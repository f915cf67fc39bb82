"""Uses idle time to compute what a session's next turn will need. It changes KV, never history."""

import asyncio

from llmuxd.daemon.common.origin import Client, Origin, Rank
from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.conversation.chat_model import ChatModels
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.window import trimming_work
from llmuxd.daemon.memory.buffers import BufferBudget, Use
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.scheduler.job import Job, Listener
from llmuxd.protocol.errors import LlmuxdError

# A turn that follows sooner than this does better to read everything in one step.
_PAUSE_SECONDS = 0.01


class _Done(Listener):
    def __init__(self) -> None:
        self.event = asyncio.Event()

    def on_end(self, outcome: str | Exception) -> None:
        self.event.set()


class ReadAhead:
    """It holds no history but the session's own, and whoever unloads that cancels it. It loads no model."""

    def __init__(self, chat_models: ChatModels, budget: BufferBudget) -> None:
        self._chat_models = chat_models
        self._budget = budget
        self._stopped = False
        self._plans: dict[Session, asyncio.TimerHandle | asyncio.Task[None]] = {}
        self._jobs: dict[Session, tuple[ModelRuntime, Job]] = {}

    def plan(self, session: Session, client: Client, top_up: bool = False, next_turn_tokens: int = 0) -> None:
        """`next_turn_tokens` is the room that the next turn is expected to need."""

        def start() -> None:
            self._plans[session] = asyncio.create_task(self._read(session, client, top_up, next_turn_tokens))

        self.cancel(session)
        history = session.history
        if history and (history.preamble or history.messages) and not self._stopped:
            self._plans[session] = asyncio.get_running_loop().call_later(_PAUSE_SECONDS, start)

    def stop(self) -> None:
        self._stopped = True
        for session in list(self._plans):
            self.cancel(session)

    def cancel(self, session: Session) -> None:
        if plan := self._plans.pop(session, None):
            plan.cancel()
        if session in self._jobs:
            runtime, job = self._jobs.pop(session)
            # The step under way is left to finish, since the turn that has just come probably needs it.
            runtime.cancel(job, interrupt=False)

    async def _read(self, session: Session, client: Client, top_up: bool, next_turn_tokens: int) -> None:
        history, model = session.history, self._chat_models.ready_for(session.settings)
        if not (history and model and history.model == model.prompter.fingerprint):
            del self._plans[session]
            return
        runtime, window = model.runtime, model.window(session.settings)
        is_urgent = session.settings.priority == "interactive"
        origin = Origin(client, Rank.INTERACTIVE_READ_AHEAD if is_urgent else Rank.READ_AHEAD)

        async def compute(tokens: Tokens, is_history: bool) -> None:
            if not (0 < len(tokens) < window.tokens and runtime.pool_tokens):
                return
            job = Job(
                runtime.cache_key(session.uid, model.adapter),
                client.pid,
                origin.rank,
                tokens,
                max_length=len(tokens),
                picker=None,
                listener=(done := _Done()),
                owner=session.owner,
                keeps=is_history,
                top_up=top_up and is_history,
                system_length=history.system_length,
                adapter=model.adapter,
            )
            self._jobs[session] = runtime, job
            runtime.submit(job)
            await done.event.wait()
            del self._jobs[session]

        await compute(history.prefix, is_history=True)
        will_overflow = len(history.prefix) + next_turn_tokens > window.tokens
        if window.may_drop and will_overflow and len(history.turn_starts()) > 1 and runtime.pool_tokens:
            charge = self._budget.charge(Use.HISTORY, client)
            try:
                if charge.try_resize(4 * len(history.prefix)):
                    size = trimming_work(history)
                    trimmed = (await model.run(origin, size, window.trimmed, history)).prefix
                    await compute(trimmed, is_history=False)
            except LlmuxdError:
                pass  # the turn that overflows will be told
            finally:
                charge.resize(0)
        del self._plans[session]
