"""Takes a request to its handler, and its one answer back."""

from collections.abc import Callable

from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.conversation.operation import Answer, Caller, Operation, as_error
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.services import Handler
from llmuxd.daemon.conversation.turn_queue import OPERATION_BYTES, TurnQueue
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.server.params import Params, check_params
from llmuxd.daemon.server.signatures import Signature
from llmuxd.protocol.errors import Code, LlmuxdError

# These hold no memory, or free some, so they are served however full the buffers are.
_ALWAYS_SERVED = {
    "hello",
    "status",
    "metrics",
    "diagnostics",
    "cancel",
    "session.abort",
    "session.close",
    "session.info",
    "session.list",
}


class Dispatcher:
    def __init__(
        self,
        signatures: dict[str, Signature],
        handlers: dict[str, Handler],
        registry: Registry,
        desk: TurnQueue,
        events: EventLog,
    ) -> None:
        self._signatures = signatures
        self._handlers = handlers
        self.registry = registry
        self.desk = desk
        self._events = events
        self.operations: set[Operation] = set()
        self.refusal: LlmuxdError | None = None  # set at shutdown

    def dispatch(
        self, caller: Caller, method: str, params: Params, weight: int, respond: Callable[[Answer], None]
    ) -> None:
        """`weight` is the most memory that `params` can take. It is charged until the answer."""
        charge = self.desk.charge(self.registry.origin(caller, params))
        # The bound takes every character for four bytes, which matters only in a long request.
        size = OPERATION_BYTES + (weight if weight <= OPERATION_BYTES else weigh(params))

        def finish(answer: Answer) -> None:
            charge.resize(0)
            if isinstance(answer, LlmuxdError):
                known = method if method in self._handlers else None
                self._events.add(
                    "request failed", True, method=known, code=answer.code, uid=caller.uid, pid=caller.pid
                )
            respond(answer)

        def on_finish(operation: Operation) -> None:
            self.operations.remove(operation)
            assert operation.answer is not None
            finish(operation.answer)

        try:
            result = self._call(caller, method, params, charge, size)
        except Exception as error:
            finish(as_error(error))
            return
        if isinstance(result, Operation):
            charge.resize(size)
            self.operations.add(result)
            result.on_finish.append(on_finish)
        else:
            finish(result)

    def _call(
        self, caller: Caller, method: str, params: Params, charge: Charge, size: int
    ) -> Answer | Operation:
        if self.refusal:
            return self.refusal
        signature = self._signatures.get(method)
        if signature is None:
            message = f"there is no method {method[:64]!r}; the methods are {', '.join(self._signatures)}"
            raise LlmuxdError(Code.UNKNOWN_METHOD, message)
        checked = check_params(params, *signature)
        if method not in _ALWAYS_SERVED:
            self.desk.hold(charge, size)
        return self._handlers[method](caller, checked)
