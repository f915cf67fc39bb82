"""The methods that change a history without running the model: append, reset, and abort with a part kept."""

from collections.abc import Sequence
from dataclasses import replace

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.chat_model import ChatModel
from llmuxd.daemon.conversation.generation import ReplyOptions
from llmuxd.daemon.conversation.messages import message_of
from llmuxd.daemon.conversation.operation import Caller, Operation, Params, Result
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.turn import Exchange
from llmuxd.daemon.storage.history import History, Message
from llmuxd.daemon.storage.transcripts import Receipt


class Edits:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._histories = services.histories

    def append(self, caller: Caller, params: Params) -> Operation:
        session = self._services.registry.get(caller, params["session"])
        origin = self._services.registry.origin(caller, params)
        message = message_of(params)

        async def work() -> Result:
            dropped = await self._add(session, origin, [message], None)
            return {"tokens": session.token_count, "dropped_turns": dropped}

        return self._services.in_order(session, work)

    async def _add(
        self, session: Session, origin: Origin, added: Sequence[Message], latest: Exchange | None
    ) -> int:
        model, old = await self._services.load(session, origin)
        window = model.window(session.settings)

        def extend() -> tuple[History, int]:
            fit = window.fit(old, added, room=1, later_room=window.reply_room(ReplyOptions.max_tokens))
            return model.prompter.extend(fit.base, added), fit.dropped_turns

        size = window.fitting_work(old, sum(message.size for message in added), room=1)
        history, dropped = await model.run(origin, size, extend)
        await self._commit(session, origin, model, history, session.receipt, latest)
        return dropped

    async def _commit(
        self,
        session: Session,
        origin: Origin,
        model: ChatModel,
        history: History,
        receipt: Receipt | None = None,
        latest: Exchange | None = None,
    ) -> None:
        self._histories.make_room(session, origin, history.weight)
        await self._histories.commit(session, origin, model, history, receipt, latest)
        self._services.read_ahead.plan(session, origin.client)

    def reset(self, caller: Caller, params: Params) -> Operation:
        session = self._services.registry.get(caller, params["session"])
        origin = self._services.registry.origin(caller, params)

        async def work() -> Result:
            model = await self._services.chat_models.get_for(session.settings, origin)
            preamble = (await self._histories.load(session, origin, model)).preamble
            self._services.read_ahead.cancel(session)
            blank = await model.run(origin, preamble.work_size, model.prompter.start, preamble)
            await self._commit(session, origin, model, blank)
            return {}

        return self._services.in_order(session, work)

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
        if not is_open and any(turn.exchange for turn in session.turns):
            return {"aborted": 0, "kept": False, "dropped_turns": 0}
        origin = self._services.registry.origin(caller, params)
        if session.is_being_edited:
            self._services.turns.require_room(origin)

        async def keep() -> Result:
            if session.latest and session.latest.stream == stream:
                model, old = await self._services.load(session, origin)
                # A change of model forgets the latest turn, whose tokens were the old one's.
                if latest := session.latest:
                    dropped = await self._keep(session, origin, model, old, latest, params)
                    return {"aborted": aborted, "kept": True, "dropped_turns": dropped}
            return {"aborted": aborted, "kept": False, "dropped_turns": 0}

        return self._services.in_order(session, keep)

    async def _keep(
        self,
        session: Session,
        origin: Origin,
        model: ChatModel,
        old: History,
        latest: Exchange,
        params: Params,
    ) -> int:
        """Returns how many turns left the window to make room."""
        text, vocabulary = _leading(latest.progress.text, params), model.runtime.blueprint.vocabulary

        def reply() -> Message:
            return Message("assistant", text, tokens=vocabulary.respell(latest.progress.tokens, text))

        def shorten() -> History:
            return model.prompter.start(old.preamble, (*old.messages[:-1], reply()), old.first)

        if not latest.committed:
            added = [*latest.asked, await model.run(origin, len(text), reply)]
            return await self._add(session, origin, added, replace(latest, committed=True))
        # A reply that is kept whole keeps its calls. One that is only a call has no text to tell that by.
        keeps_nothing = not (params.get("keep_chars") or params.get("keep_bytes"))
        if text != old.messages[-1].text or (keeps_nothing and old.messages[-1].tool_calls):
            receipt = session.receipt
            if receipt and receipt.turn_id == latest.turn_id:
                receipt = receipt.cut_to(text)
            shortened = await model.run(origin, old.work_size, shorten)
            await self._commit(session, origin, model, shortened, receipt, latest)
        return 0


def _leading(text: str, params: Params) -> str:
    if "keep_chars" in params:
        return text[: params["keep_chars"]]
    return text.encode()[: params["keep_bytes"]].decode(errors="ignore")
