"""A session of the sleep trial, and what the daemon should know of it."""

import itertools
from typing import Any

from llmuxd.tools.soak.link import Call, require
from llmuxd.tools.soak.transcript import Transcript
from llmuxd.tools.soak.trial import Trial

# Started afresh at this size, so that neither the window nor the pool ever drops any of it.
_MOST_TOKENS = 256


class Talker:
    def __init__(self, trial: Trial, model: str, name: str | None) -> None:
        self._trial = trial
        self.model = model
        self.name = name
        self._transcript = Transcript(trial.filler.text(12, 16))
        self._turn_ids = itertools.count()
        self._unanswered: dict[str, Any] | None = None
        self._tokens = 0
        self._computed_tokens = 0  # of those, the ones whose KV the daemon must have kept

    async def open(self) -> None:
        opened = await self._trial.call(
            "session.open", system=self._transcript.system, name=self.name, model=self.model
        )
        self._session = opened["session"]

    async def reopen(self) -> None:
        """After a kill, which may cost KV, unnamed sessions and a turn that was never answered."""
        self._computed_tokens = 0
        if self.name is None:
            self._transcript.messages.clear()
            self._tokens, self._unanswered = 0, None
            await self.open()
            return
        opened = await self._trial.call("session.open", name=self.name)
        require(opened["resumed"] and opened["session"] == self._session, "a named session to resume", opened)
        model = (await self._trial.call("session.info", session=self._session))["model"]
        require(model == self.model, "a named session to keep its model", self.model, model)
        if self._unanswered:
            # Its `turn_id` makes it count once, whether or not it had been stored.
            await self.finish(self._trial.link.call("session.chat", **self._unanswered))
            self._computed_tokens = 0
        await self._compare_history()

    async def make_room(self) -> None:
        if self._tokens > min(_MOST_TOKENS, self._trial.hello["context"] // 3):
            await self._trial.call("session.reset", session=self._session)
            self._transcript.messages.clear()
            self._tokens = self._computed_tokens = 0

    def begin(self, max_tokens: int) -> Call:
        self._unanswered = {
            "session": self._session,
            "text": self._trial.filler.text(8, 12),
            "turn_id": next(self._turn_ids),
            "max_tokens": max_tokens,
            "temperature": 0,
        }
        return self._trial.link.call("session.chat", stream=True, **self._unanswered)

    async def finish(self, turn: Call) -> int:
        """Gives how many tokens of the history it read again."""
        assert self._unanswered
        reply = await self._trial.watcher.wait(turn)
        require(self._transcript.apply(self._unanswered["text"], reply), "a reply", turn.error, reply)
        self._unanswered = None
        usage = reply["usage"]
        reread: int = max(0, self._computed_tokens - usage["cached_tokens"])
        self._tokens = usage["prompt_tokens"] + usage["completion_tokens"]
        self._computed_tokens = self._tokens - 1  # the last is computed only when something follows it
        await self._compare_history()
        return reread

    async def _compare_history(self) -> None:
        messages = (await self._trial.call("session.history", session=self._session))["messages"]
        expected = self._transcript.to_wire()
        require(messages == expected, "the history that was acknowledged", messages, expected)
        self._trial.tally.histories_compared += 1
