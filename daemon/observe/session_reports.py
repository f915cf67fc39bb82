"""The methods that describe sessions. They load nothing."""

import asyncio

from llmuxd.daemon.conversation.operation import Caller, Params, Result
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.protocol.status import SessionInfo


class SessionReports:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._registry = services.registry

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
        models, settings, counters = self._services.models, session.settings, session.counters
        runtime = models.named(settings.model)
        is_resident = (
            runtime
            and runtime.pool_tokens
            and (
                session.state is TurnState.RUNNING or runtime.cache.holds(session.owner, session.token_count)
            )
        )
        adapter = models.adapters.named(settings.adapter) if settings.adapter else None
        context = runtime.blueprint.window_beside(adapter.size if adapter else 0) if runtime else 0
        is_stored = self._services.histories.has_stored_kv(session)
        return {
            "session": session.id,
            "name": session.name,
            "uid": session.uid,
            "pid": session.opener_pid,
            "model": settings.model or models.default.name,
            "adapter": settings.adapter,
            "priority": settings.priority,
            "has_schema": session.history.preamble.schema is not None if session.history else None,
            "state": session.state.value,
            "tokens": session.token_count,
            "window": min(filter(None, (settings.window, context)), default=0),
            "residence": "memory" if is_resident else "disk" if is_stored else "none",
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
