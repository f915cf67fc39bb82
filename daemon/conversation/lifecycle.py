"""The methods that begin, copy, read and end sessions."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import fields, replace

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.adapted import left_to_adapter, tuned_model, with_tuned
from llmuxd.daemon.conversation.chat_model import ChatModel
from llmuxd.daemon.conversation.generation import ReplyOptions
from llmuxd.daemon.conversation.messages import messages_of
from llmuxd.daemon.conversation.operation import Caller, Operation, Params, Result
from llmuxd.daemon.conversation.reply_options import tools_of
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.session import Closing, Session
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.memory.plan import BLANK_HISTORIES, BLANK_HISTORY_BYTES
from llmuxd.daemon.storage.history import History, Preamble
from llmuxd.daemon.storage.transcripts import Settings

_SETTINGS = [setting.name for setting in fields(Settings)]
_PREAMBLE_PARTS = {"system": "system", "tools": "tools", "json_schema": "schema", "examples": "examples"}


def _mismatch(params: Params, given: Preamble, stored: Preamble, model: ChatModel) -> dict[str, str]:
    """The parts of the stored preamble that cannot stay as they are, by their names on the wire."""
    differing = {
        wire: name
        for wire, name in _PREAMBLE_PARTS.items()
        if wire in params and getattr(given, name) != getattr(stored, name)
    }
    return differing | ({"tools": "tools"} if model.lacks_tools(stored) else {})


def _require_usable(model: ChatModel, params: Params, given: Preamble) -> None:
    model.require_tools(given)
    if (asked := params.get("window", 0)) > (limit := model.context):
        raise invalid("window", f"must be at most {limit}", asked=asked, limit=limit)


class Lifecycle:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry = services.registry
        self._histories = services.histories
        # Blank histories by uid, model and system prompt, so that opening the usual session needs no worker.
        self._blanks: dict[tuple[int, bytes, str | None], History] = {}

    def open(self, caller: Caller, params: Params) -> Result | Operation:
        examples = tuple(messages_of(params, "examples"))
        preamble = Preamble(
            params.get("system") or None, tools_of(params), params.get("json_schema"), examples
        )
        changes = {name: params[name] for name in _SETTINGS if name in params}
        name, origin = params.get("name"), self._registry.origin(caller, params)
        known = None if name is None else self._registry.named(caller.uid, name)
        if known and (closing := known.closing):
            return Operation(lambda: self._open_after(closing, caller, params))
        file = self._services.models.find(params.get("model", known.settings.model if known else None))
        if "model" in changes:
            changes["model"] = file.name
        # What an adapter's name means takes a read of its file to tell.
        is_adapted = "adapter" in params or (known and known.settings.adapter)
        ready = None if is_adapted else self._services.chat_models.ready(self._services.models.of_file(file))
        if ready:
            _require_usable(ready, params, preamble)
        if known:
            history, settings = known.settled_history, replace(known.settings, **changes)
            if (
                ready
                and history
                and settings == known.settings
                and not _mismatch(params, preamble, history.preamble, ready)
            ):
                return self._opened(known, origin, resumed=True)
            return self._services.in_order(
                known, lambda: self._resume(known, origin, params, preamble, changes)
            )
        session = self._registry.create(caller, name, Settings(**changes))
        is_plain = preamble == Preamble(preamble.system)
        if ready and is_plain and name is None and "window" not in changes:
            blank = self._blanks.get((caller.uid, ready.prompter.fingerprint, preamble.system))
            if blank and session.try_charge(origin, blank.weight):
                session.adopt(blank, None, None, session.settings)
                return self._opened(session, origin, resumed=False)

        async def create() -> Result:
            model, settings = await self._choose_model(origin, params, preamble, Settings(), changes)
            left = left_to_adapter(params, Settings(), Preamble())
            settings = replace(settings, from_adapter=left) if model.adapter else settings
            history = await self._start(
                origin, model, with_tuned(preamble, model.adapter, left), History(), settings
            )
            if is_plain and not is_adapted and history.weight <= BLANK_HISTORY_BYTES:
                if len(self._blanks) >= BLANK_HISTORIES:
                    del self._blanks[next(iter(self._blanks))]
                self._blanks[caller.uid, history.model, preamble.system] = history
            await self._establish(session, origin, model, history, settings)
            return self._opened(session, origin, resumed=False)

        return Operation(lambda: self._or_remove(session, create), session)

    async def _open_after(self, closing: Operation, caller: Caller, params: Params) -> Result:
        await asyncio.wait([closing.task])
        opened = self.open(caller, params)
        return await opened.result() if isinstance(opened, Operation) else opened

    async def _choose_model(
        self, origin: Origin, params: Params, given: Preamble, before: Settings, changes: Params
    ) -> tuple[ChatModel, Settings]:
        settings, models = replace(before, **changes), self._services.models
        if params.get("adapter") == "":
            settings = replace(settings, adapter=None)
        elif "adapter" in params:
            adapter = await models.adapters.get(params["adapter"], origin)
            settings = replace(settings, adapter=adapter.name)
            if "model" not in params and adapter.name != before.adapter:
                settings = replace(settings, model=tuned_model(adapter, models.catalog) or before.model)
        model = await self._services.chat_models.get_for(settings, origin)
        _require_usable(model, params, given)
        return model, settings

    async def _start(
        self, origin: Origin, model: ChatModel, preamble: Preamble, kept: History, settings: Settings
    ) -> History:
        """Checks that a preamble can be used, and puts `kept`'s messages after it."""
        window, generator = model.window(settings), model.generator
        window.require(0, 0, preamble.size)
        for options in (ReplyOptions(schema=preamble.schema), ReplyOptions(tools=preamble.tools)):
            if options.constraint_hash is not None:
                await model.run(origin, generator.work_size(options, 0), generator.grammar, options)
        history = await model.run(
            origin,
            preamble.work_size + kept.work_size,
            model.prompter.start,
            preamble,
            kept.messages,
            kept.first,
        )
        window.require_preamble(history)
        return history

    async def _establish(
        self, session: Session, origin: Origin, model: ChatModel, history: History, settings: Settings
    ) -> None:
        self._histories.make_room(session, origin, history.weight)
        await self._histories.commit(session, origin, model, history, settings=settings)

    async def _or_remove(self, session: Session, create: Callable[[], Awaitable[Result]]) -> Result:
        try:
            return await create()
        except Exception:
            self._registry.remove(session, "refused")
            raise

    def _opened(self, session: Session, origin: Origin, resumed: bool) -> Result:
        if not session.turns:
            self._services.read_ahead.plan(session, origin.client)
        history = session.history or History()
        taken = {"system_tokens": history.system_length, "tool_tokens": history.tool_length}
        return {"session": session.id, "resumed": resumed} | taken

    async def _resume(
        self, session: Session, origin: Origin, params: Params, given: Preamble, changes: Params
    ) -> Result:
        model, settings = await self._choose_model(origin, params, given, session.settings, changes)
        old = history = await self._histories.load(session, origin, model)
        left = left_to_adapter(params, session.settings, old.preamble)
        settings = replace(settings, from_adapter=left) if model.adapter else settings
        # What the app left to the adapter follows it when it is tuned again or swapped, and is no mismatch.
        stored = with_tuned(old.preamble, model.adapter, left)
        differing, policy = _mismatch(params, given, stored, model), params.get("on_mismatch", "error")
        if differing and policy == "error":
            model.require_stored_tools(session.id, stored)
            problem = "differs from the stored session's; set on_mismatch to reset or keep_history"
            raise invalid(next(iter(differing)), problem, session=session.id)
        if differing or stored != old.preamble:
            preamble = replace(stored, **{name: getattr(given, name) for name in differing.values()})
            kept = History() if differing and policy == "reset" else old
            history = await self._start(origin, model, preamble, kept, settings)
            self._histories.make_room(session, origin, history.weight)
        elif changes.keys() & {"window", "model", "adapter"}:
            model.window(settings).require_preamble(history)
        if history is not old or settings != session.settings:
            receipt = session.receipt if history.messages else None
            latest = session.latest if history is old else None
            await self._histories.commit(session, origin, model, history, receipt, latest, settings)
        return self._opened(session, origin, resumed=True)

    def history(self, caller: Caller, params: Params) -> Result | Operation:
        session = self._registry.get(caller, params["session"])

        async def read() -> Result:
            transcript = await self._histories.read(session, self._registry.origin(caller, params))
            return {"messages": transcript.history.to_wire()}

        if history := session.settled_history:
            return {"messages": history.to_wire()}
        return self._services.in_order(session, read)

    def fork(self, caller: Caller, params: Params) -> Operation:
        source = self._registry.get(caller, params["session"])
        name, origin = params.get("name"), self._registry.origin(caller, params)

        async def copy(model: ChatModel, history: History) -> Result:
            model.require_stored_tools(source.id, history.preamble)
            if name is not None and (taken := self._registry.named(caller.uid, name)):
                raise invalid("name", "belongs to an open session", session=taken.id)
            fork = self._registry.create(caller, name, source.settings)

            async def create() -> Result:
                await self._establish(fork, origin, model, history, fork.settings)
                self._histories.share_stored_kv(source, fork)
                return {"session": fork.id}

            # Others can find the fork by its name already, and must wait until it is stored.
            return await Operation(lambda: self._or_remove(fork, create), fork).result()

        async def load_then_copy() -> Result:
            return await copy(*await self._services.load(source, origin))

        model = self._services.chat_models.ready_for(source.settings)
        if model and (settled := source.settled_history):
            return Operation(lambda: copy(model, settled))
        return self._services.in_order(source, load_then_copy)

    def close(self, caller: Caller, params: Params) -> Result | Operation:
        session = self._registry.get(caller, params["session"], or_operator=True)
        origin = self._registry.origin(caller, params)

        async def erase() -> Result:
            if session.name is not None:
                await self._histories.delete_transcript(session, origin)
            self._registry.remove(session, "closed")
            return await self._erased()

        session.abort_turns()
        if session.name is not None or session.is_being_edited or session.state is TurnState.COMPLETING:
            if session.closing:
                self._services.turns.require_room(origin)
            return Closing(erase, session)
        has_files = self._histories.has_stored_kv(session)
        self._registry.remove(session, "closed")
        return Operation(self._erased) if has_files else {}

    async def _erased(self) -> Result:
        await self._histories.erased()
        return {}
