"""What the method handlers work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.conversation.choice import Chooser
from llmuxd.daemon.conversation.generation import Generator
from llmuxd.daemon.conversation.history_store import HistoryStore
from llmuxd.daemon.conversation.operation import Caller, Operation, Result
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.conversation.window import Window, Windows
from llmuxd.daemon.decoding.structured.tool_calls import normalise_tools
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.server.params import Params, invalid
from llmuxd.daemon.storage.history import History
from llmuxd.protocol.limits import Limits

Handler = Callable[[Caller, Params], Result | Operation]

_MAX_WAITING_EDITS = 256
_NO_TOOL_FORMAT = (
    "the model's chat template has no <tool_call> format; use a model such as Granite or Qwen, "
    "or give a template with --chat-template"
)


@dataclass(frozen=True)
class Services:
    limits: Limits
    takes_tools: bool
    vocabulary: Vocabulary
    windows: Windows
    workers: TextWorkers
    registry: Registry
    keeper: HistoryStore
    read_ahead: ReadAhead
    cache: KvCache
    desk: TurnQueue
    generator: Generator
    chooser: Chooser

    def window(self, session: Session) -> Window:
        return self.windows.of(session.settings)

    def tools(self, params: Params) -> list[dict[str, Any]] | None:
        if not params.get("tools"):
            return None
        if not self.takes_tools:
            raise invalid("tools", f"cannot be used: {_NO_TOOL_FORMAT}")
        return normalise_tools(params["tools"])

    def lacks_tools(self, history: History) -> bool:
        """Whether it was stored with tools, under another model than this one, which has none."""
        return bool(history.preamble.tools) and not self.takes_tools

    def require_tools(self, session: Session, history: History) -> None:
        if self.lacks_tools(history):
            problem = (
                f"of the stored session cannot be used: {_NO_TOOL_FORMAT}. To go on without tools, open it "
                "with on_mismatch set to keep_history or reset"
            )
            raise invalid("tools", problem, session=session.id)

    async def usable_history(self, session: Session, origin: Origin) -> History:
        """The history, for anything that builds on it."""
        history = await self.keeper.load(session, origin)
        self.require_tools(session, history)
        return history

    def in_order(self, caller: Caller, session: Session, work: Callable[[], Awaitable[Result]]) -> Operation:
        """Runs `work` once the session's earlier operations have ended."""
        if len(session.operations) >= _MAX_WAITING_EDITS:
            raise self.desk.busy("too many requests are waiting on this session", limit=_MAX_WAITING_EDITS)
        return self.registry.enqueue(session, Operation(caller, work))


def at_once(caller: Caller, work: Callable[[], Awaitable[Result]]) -> Operation:
    operation = Operation(caller, work)
    operation.begin()
    return operation
