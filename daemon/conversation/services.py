"""What the conversation's methods work with."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.conversation.chat_model import ChatModel, ChatModels
from llmuxd.daemon.conversation.history_store import HistoryStore
from llmuxd.daemon.conversation.operation import Operation, Result
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.storage.history import History
from llmuxd.protocol.limits import Limits

_MAX_WAITING_EDITS = 256


@dataclass(frozen=True)
class Services:
    limits: Limits
    models: Models
    chat_models: ChatModels
    registry: Registry
    histories: HistoryStore
    read_ahead: ReadAhead
    turns: TurnQueue

    async def load(
        self, session: Session, origin: Origin, need: Need = Need.TOKENIZER
    ) -> tuple[ChatModel, History]:
        """A session's model and history, for anything that builds on them."""
        model = await self.chat_models.get_for(session.settings, origin, need)
        history = await self.histories.load(session, origin, model, need)
        model.require_stored_tools(session.id, history.preamble)
        return model, history

    def in_order(self, session: Session, work: Callable[[], Awaitable[Result]]) -> Operation:
        """Runs `work` once the session's earlier operations have ended."""
        if len(session.operations) >= _MAX_WAITING_EDITS:
            raise self.turns.busy("too many requests are waiting on this session", limit=_MAX_WAITING_EDITS)
        return Operation(work, session)
