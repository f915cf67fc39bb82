"""Which handler serves each method, and the two that are only a call into the runtime: sleep and wake."""

from collections.abc import Callable

from llmuxd.board.memory import process_memory
from llmuxd.daemon.common.origin import Rank
from llmuxd.daemon.conversation.chat import Chat
from llmuxd.daemon.conversation.edits import Edits
from llmuxd.daemon.conversation.lifecycle import Lifecycle
from llmuxd.daemon.conversation.operation import Caller, Operation, Params, Result
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.observe.model_list import ModelList
from llmuxd.daemon.observe.reports import Reports
from llmuxd.daemon.observe.session_reports import SessionReports
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.protocol.errors import Code, LlmuxdError

Handler = Callable[[Caller, Params], Result | Operation]


def handlers(services: Services, reports: Reports) -> dict[str, Handler]:
    chat, edits, lifecycle = Chat(services), Edits(services), Lifecycle(services)
    sessions, model_list = SessionReports(services), ModelList(services.models, reports.shared.text_workers)
    return {
        "hello": lambda caller, params: reports.hello(),
        "status": lambda caller, params: dict(reports.status()),
        "metrics": lambda caller, params: reports.metrics(),
        "diagnostics": lambda caller, params: dict(reports.diagnostics(caller)),
        "models": lambda caller, params: Operation(model_list.describe),
        "sleep": lambda caller, params: _sleep(services.models, caller, params),
        "wake": lambda caller, params: _wake(services.models, caller, params),
        "session.open": lifecycle.open,
        "session.fork": lifecycle.fork,
        "session.history": lifecycle.history,
        "session.close": lifecycle.close,
        "session.info": sessions.info,
        "session.list": sessions.list,
        "session.append": edits.append,
        "session.reset": edits.reset,
        "session.abort": edits.abort,
        "session.chat": chat.chat,
        "session.choose": chat.choose,
        "generate": chat.generate,
        "cancel": chat.cancel,
        "tokenize": chat.tokenize,
    }


def _require_operator(caller: Caller, action: str) -> None:
    if not caller.is_operator:
        raise LlmuxdError(Code.FORBIDDEN, f"only root and the daemon's user may {action}")


def _sleep(models: Models, caller: Caller, params: Params) -> Operation:
    _require_operator(caller, "put the daemon to sleep")
    asleep = models.sleep(caller if params.get("hold") and not caller.departed else None)

    async def answer() -> Result:
        await asleep
        return {"resident_bytes": process_memory()[0]}

    return Operation(answer)


def _wake(models: Models, caller: Caller, params: Params) -> Operation:
    if models.holders:
        _require_operator(caller, "end a hold")
    # A misspelt name ends no hold, but a model that cannot be loaded must not keep one.
    name = params.get("model")
    if name is not None and not (models.catalog.find(name) or models.named(name)):
        raise models.catalog.not_found(name)

    async def load() -> Result:
        (await models.get(name, Need.WEIGHTS, Rank.INTERACTIVE)).mark_needed(Rank.INTERACTIVE)
        return {}

    # Started first, so that no held turn has its model loaded only to make way for this one.
    loading = Operation(load)
    if caller.is_operator:
        models.end_hold()
    return loading
