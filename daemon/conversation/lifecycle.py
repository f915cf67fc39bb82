"""The methods that begin, copy, inspect and end sessions."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import fields, replace

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.generation import ReplyOptions
from llmuxd.daemon.conversation.operation import Caller, Operation, Result
from llmuxd.daemon.conversation.services import Handler, Services, at_once
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.memory.plan import BLANK_HISTORIES, BLANK_HISTORY_BYTES
from llmuxd.daemon.server.params import Params, invalid
from llmuxd.daemon.storage.history import History, Preamble
from llmuxd.daemon.storage.transcripts import Settings
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.status import SessionInfo

_SETTINGS = [setting.name for setting in fields(Settings)]


async def _result_of(operation: Operation) -> Result:
    answer = await operation.ended()
    if isinstance(answer, LlmuxdError):
        raise answer
    return answer


class LifecycleMethods:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry = services.registry
        self._keeper = services.keeper
        # Blank histories by uid and system prompt, so that opening the usual session needs no worker.
        self._blanks: dict[tuple[int, str | None], History] = {}
        self.handlers: dict[str, Handler] = {
            "session.open": self.open,
            "session.fork": self.fork,
            "session.history": self.history,
            "session.info": self.info,
            "session.list": self.list,
            "session.close": self.close,
        }

    def open(self, caller: Caller, params: Params) -> Result | Operation:
        preamble = Preamble(
            params.get("system") or None, self._services.tools(params), params.get("json_schema")
        )
        changes = {name: params[name] for name in _SETTINGS if name in params}
        name, origin = params.get("name"), self._registry.origin(caller, params)
        if name is not None and (known := self._registry.named(caller.uid, name)):
            if (closing := known.closing) and closing.answer is None:
                return at_once(caller, lambda: self._open_after(closing, caller, params))
            history = known.settled_history
            is_unchanged = replace(known.settings, **changes) == known.settings
            if history and is_unchanged and not self._mismatch(params, preamble, history):
                return self._opened(known, origin, resumed=True)
            return self._services.in_order(
                caller, known, lambda: self._resume(known, origin, params, preamble, changes)
            )
        session = self._registry.create(caller, name, Settings(**changes))
        is_plain = preamble.tools is None and preamble.schema is None
        blank = self._blanks.get((caller.uid, preamble.system)) if is_plain else None
        is_quick = name is None and "window" not in changes
        if blank and is_quick and self._keeper.try_charge(session, origin, blank.weight):
            self._keeper.set_history(session, blank)
            return self._opened(session, origin, resumed=False)

        async def create() -> Result:
            history = await self._start(origin, preamble, History(), session.settings)
            if is_plain and history.weight <= BLANK_HISTORY_BYTES:
                if len(self._blanks) >= BLANK_HISTORIES:
                    del self._blanks[next(iter(self._blanks))]
                self._blanks[caller.uid, preamble.system] = history
            await self._establish(session, origin, history)
            return self._opened(session, origin, resumed=False)

        return self._services.in_order(caller, session, lambda: self._or_remove(session, create))

    def _mismatch(self, params: Params, given: Preamble, stored: History) -> dict[str, str]:
        """The parts of the stored preamble that cannot stay as they are, by their names on the wire."""
        differing = {
            wire: name
            for wire, name in {"system": "system", "tools": "tools", "json_schema": "schema"}.items()
            if wire in params and getattr(given, name) != getattr(stored.preamble, name)
        }
        return differing | ({"tools": "tools"} if self._services.lacks_tools(stored) else {})

    async def _open_after(self, closing: Operation, caller: Caller, params: Params) -> Result:
        await closing.ended()
        opened = self.open(caller, params)
        return await _result_of(opened) if isinstance(opened, Operation) else opened

    async def _start(self, origin: Origin, preamble: Preamble, kept: History, settings: Settings) -> History:
        """Checks that a preamble can be used, and puts `kept`'s messages after it."""
        window, generator = self._services.windows.of(settings), self._services.generator
        window.require(0, 0, preamble.size)
        for options in (ReplyOptions(schema=preamble.schema), ReplyOptions(tools=preamble.tools)):
            if options.constraint_hash is not None:
                await self._services.workers.run(
                    origin, generator.work_size(options, 0), generator.grammar, options
                )
        history = await self._services.workers.run(
            origin, preamble.size + kept.work_size, window.prompter.start, preamble, kept.messages, kept.first
        )
        window.require(history.system_length, 1)
        return history

    async def _establish(self, session: Session, origin: Origin, history: History) -> None:
        self._keeper.make_room(session, origin, history.weight)
        await self._keeper.commit(session, origin, history, None)

    async def _or_remove(self, session: Session, create: Callable[[], Awaitable[Result]]) -> Result:
        try:
            return await create()
        except Exception:
            self._registry.remove(session, "refused")
            raise

    def _opened(self, session: Session, origin: Origin, resumed: bool) -> Result:
        if not session.turns:
            self._services.read_ahead.plan(session, origin.client)
        return {"session": session.id, "resumed": resumed}

    async def _resume(
        self, session: Session, origin: Origin, params: Params, given: Preamble, changes: Params
    ) -> Result:
        old = history = await self._keeper.load(session, origin)
        settings = replace(session.settings, **changes)
        if differing := self._mismatch(params, given, old):
            policy = params.get("on_mismatch", "error")
            if policy == "error":
                self._services.require_tools(session, old)
                problem = "differs from the stored session's; set on_mismatch to reset or keep_history"
                raise invalid(next(iter(differing)), problem, session=session.id)
            preamble = replace(old.preamble, **{name: getattr(given, name) for name in differing.values()})
            kept = old if policy == "keep_history" else History()
            history = await self._start(origin, preamble, kept, settings)
            self._keeper.make_room(session, origin, history.weight)
            session.latest = None
        elif "window" in changes:
            self._services.windows.of(settings).require(history.system_length, 1)
        if history is not old or settings != session.settings:
            await self._keeper.commit(
                session, origin, history, session.receipt if history.messages else None, settings
            )
        return self._opened(session, origin, resumed=True)

    def history(self, caller: Caller, params: Params) -> Result | Operation:
        session = self._registry.get(caller, params["session"])

        async def load() -> Result:
            origin = self._registry.origin(caller, params)
            return {"messages": (await self._keeper.load(session, origin)).to_wire()}

        if history := session.settled_history:
            return {"messages": history.to_wire()}
        return self._services.in_order(caller, session, load)

    def fork(self, caller: Caller, params: Params) -> Operation:
        source = self._registry.get(caller, params["session"])
        name, origin = params.get("name"), self._registry.origin(caller, params)

        async def copy(history: History) -> Result:
            self._services.require_tools(source, history)
            if name is not None and (taken := self._registry.named(caller.uid, name)):
                raise invalid("name", "belongs to an open session", session=taken.id)
            fork = self._registry.create(caller, name, source.settings)

            async def create() -> Result:
                await self._establish(fork, origin, history)
                if self._services.cache.disk is not None:
                    self._services.cache.disk.copy_owner(source.owner, fork.owner)
                return {"session": fork.id}

            # Others can find the fork by its name already, and must wait until it is stored.
            return await _result_of(
                self._services.in_order(caller, fork, lambda: self._or_remove(fork, create))
            )

        async def load_then_copy() -> Result:
            return await copy(await self._keeper.load(source, origin))

        if settled := source.settled_history:
            return at_once(caller, lambda: copy(settled))
        return self._services.in_order(caller, source, load_then_copy)

    def close(self, caller: Caller, params: Params) -> Result | Operation:
        session = self._registry.get(caller, params["session"], or_operator=True)
        disk, origin = self._services.cache.disk, self._registry.origin(caller, params)

        async def erase() -> Result:
            if session.name is not None:
                await self._keeper.delete_transcript(session, origin)
            self._registry.remove(session, "closed")
            return await self._erased()

        session.abort_turns()
        if (
            session.name is not None
            or session.is_being_edited
            or session.states.state is TurnState.COMPLETING
        ):
            if session.closing and session.closing.answer is None:
                self._services.desk.require_room(origin)
            session.closing = self._registry.enqueue(session, Operation(caller, erase))
            return session.closing
        has_files = disk is not None and disk.holds_for(session.owner)
        self._registry.remove(session, "closed")
        return at_once(caller, self._erased) if has_files else {}

    async def _erased(self) -> Result:
        await self._keeper.erased()
        return {}

    def info(self, caller: Caller, params: Params) -> Result:
        return dict(self._describe(caller, self._registry.get(caller, params["session"])))

    def list(self, caller: Caller, params: Params) -> Result:
        visible = (session for session in self._registry if caller.is_operator or session.uid == caller.uid)
        return {"sessions": [self._describe(caller, session) for session in visible]}

    def _describe(self, caller: Caller, session: Session) -> SessionInfo:
        error = session.last_error
        if error and session.uid != caller.uid:
            # The message may quote the owner's schema.
            error = {"code": error["code"], "message": ""}
        counters = session.counters
        is_running = session.states.state is TurnState.RUNNING
        residence = (
            "memory" if is_running else self._services.cache.residence(session.owner, session.token_count)
        )
        return {
            "session": session.id,
            "name": session.name,
            "uid": session.uid,
            "pid": session.opener_pid,
            "priority": session.settings.priority,
            "has_schema": session.history.preamble.schema is not None if session.history else None,
            "state": session.states.state.value,
            "tokens": session.token_count,
            "window": self._services.window(session).tokens,
            "residence": residence,
            "idle_ms": 0
            if session.operations
            else int((asyncio.get_running_loop().time() - session.used_at) * 1000),
            "waiting_turns": sum(not turn.begun for turn in session.turns),
            "turns": counters["turns"],
            "aborted_turns": counters["aborted_turns"],
            "failed_turns": counters["failed_turns"],
            "dropped_turns": counters["dropped_turns"],
            "prompt_tokens": counters["prompt_tokens"],
            "cached_tokens": counters["cached_tokens"],
            "completion_tokens": counters["completion_tokens"],
            "last_error": error,
        }
