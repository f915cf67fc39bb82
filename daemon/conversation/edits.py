"""The methods that change a history without the model: append, reset, and abort with a part kept."""

from collections.abc import Sequence

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.operation import Caller, Operation, Result
from llmuxd.daemon.conversation.services import Handler, Services
from llmuxd.daemon.conversation.session import LatestTurn, Session
from llmuxd.daemon.server.params import Params, invalid
from llmuxd.daemon.storage.history import History, Message
from llmuxd.daemon.storage.transcripts import Receipt


class EditMethods:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._keeper = services.keeper
        self._prompter = services.windows.prompter
        self.handlers: dict[str, Handler] = {
            "session.append": self.append,
            "session.reset": self.reset,
            "session.abort": self.abort,
        }

    def append(self, caller: Caller, params: Params) -> Operation:
        session = self._services.registry.get(caller, params["session"])
        origin = self._services.registry.origin(caller, params)

        async def work() -> Result:
            dropped = await self._add(session, origin, [Message(params["role"], params["text"])])
            session.latest = None
            return {"tokens": session.token_count, "dropped_turns": dropped}

        return self._services.in_order(caller, session, work)

    async def _add(self, session: Session, origin: Origin, added: Sequence[Message]) -> int:
        old = await self._services.usable_history(session, origin)
        window = self._services.window(session)

        def extend() -> tuple[History, int]:
            fit = window.fit(old, added, room=1)
            return self._prompter.extend(fit.base, added), fit.dropped_turns

        size = window.fitting_work(old, sum(message.size for message in added), room=1)
        history, dropped = await self._services.workers.run(origin, size, extend)
        await self._commit(session, origin, history, session.receipt)
        session.counters["dropped_turns"] += dropped
        return dropped

    async def _commit(
        self, session: Session, origin: Origin, history: History, receipt: Receipt | None
    ) -> None:
        self._keeper.make_room(session, origin, history.weight)
        await self._keeper.commit(session, origin, history, receipt)
        self._services.read_ahead.plan(session, origin.client)

    def reset(self, caller: Caller, params: Params) -> Operation:
        session = self._services.registry.get(caller, params["session"])
        origin = self._services.registry.origin(caller, params)

        async def work() -> Result:
            preamble = (await self._keeper.load(session, origin)).preamble
            self._services.read_ahead.cancel(session)
            blank = await self._services.workers.run(origin, preamble.size, self._prompter.start, preamble)
            await self._commit(session, origin, blank, None)
            session.latest = None
            return {}

        return self._services.in_order(caller, session, work)

    def abort(self, caller: Caller, params: Params) -> Result | Operation:
        amounts = [name for name in ("keep_chars", "keep_bytes") if name in params]
        if len(amounts) > 1:
            raise invalid("keep_bytes", "cannot be given together with keep_chars")
        if amounts and "stream" not in params:
            raise invalid("stream", f"is required with {amounts[0]}, to name the turn")
        session = self._services.registry.get(caller, params["session"], or_operator=not amounts)
        if "stream" not in params:
            return {"aborted": session.abort_turns()}
        stream = params["stream"]
        # A tag that names an earlier turn comes too late, and must not hit the one that is running now.
        is_open = any(turn.delivery.stream == stream for turn in session.turns)
        aborted = session.abort_turns() if is_open else 0
        if not amounts:
            return {"aborted": aborted}
        if not is_open and any(turn.adds_to_history for turn in session.turns):
            return {"aborted": 0, "kept": False, "dropped_turns": 0}
        origin = self._services.registry.origin(caller, params)
        if session.is_being_edited:
            self._services.desk.require_room(origin)

        async def keep() -> Result:
            latest = session.latest
            if latest is None or latest.stream != stream:
                return {"aborted": aborted, "kept": False, "dropped_turns": 0}
            dropped = await self._keep(session, origin, latest, params)
            return {"aborted": aborted, "kept": True, "dropped_turns": dropped}

        return self._services.in_order(caller, session, keep)

    async def _keep(self, session: Session, origin: Origin, latest: LatestTurn, params: Params) -> int:
        """Returns how many turns left the window to make room."""
        old = await self._keeper.load(session, origin)
        workers, text = self._services.workers, _leading(latest.progress.text, params)

        def reply() -> Message:
            return Message(
                "assistant", text, tokens=self._services.vocabulary.respell(latest.progress.tokens, text)
            )

        def shorten() -> History:
            return self._prompter.start(old.preamble, (*old.messages[:-1], reply()), old.first)

        if not latest.committed:
            added = [*latest.asked, await workers.run(origin, len(text), reply)]
            dropped = await self._add(session, origin, added)
            latest.committed = True
            return dropped
        # A reply that is kept whole keeps its calls. One that is only a call has no text to tell that by.
        keeps_nothing = not (params.get("keep_chars") or params.get("keep_bytes"))
        if text != old.messages[-1].text or (keeps_nothing and old.messages[-1].tool_calls):
            receipt = session.receipt
            if receipt and receipt.turn_id == latest.turn_id:
                receipt = receipt.cut_to(text)
            await self._commit(session, origin, await workers.run(origin, old.work_size, shorten), receipt)
        return 0


def _leading(text: str, params: Params) -> str:
    if "keep_chars" in params:
        return text[: params["keep_chars"]]
    return text.encode()[: params["keep_bytes"]].decode(errors="ignore")
