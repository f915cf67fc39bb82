"""Takes a request to its handler, and its one answer back."""

import asyncio
import functools
from collections.abc import Callable

from llmuxd.daemon.common.errors import as_error
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.conversation.operation import Answer, Caller, Operation, Params
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.turn_queue import OPERATION_BYTES, TurnQueue
from llmuxd.daemon.memory.shares import Charge
from llmuxd.daemon.memory.weight import weigh
from llmuxd.daemon.server.methods import Handler
from llmuxd.daemon.server.params import check_params
from llmuxd.daemon.server.signatures import Signature
from llmuxd.protocol.errors import Code, LlmuxdError

# These hold no memory, or free some, so they are served however full the buffers are.
_ALWAYS_SERVED = {
    "hello",
    "status",
    "metrics",
    "diagnostics",
    "models",
    "sleep",
    "cancel",
    "session.abort",
    "session.close",
    "session.info",
    "session.list",
}
# These wait, so only a few on each connection are.
_ANSWERED_LATER = {"models", "sleep"}
_FEW = 4


class Dispatcher:
    def __init__(
        self,
        signatures: dict[str, Signature],
        handlers: dict[str, Handler],
        registry: Registry,
        turns: TurnQueue,
        events: EventLog,
    ) -> None:
        self._signatures = signatures
        self._handlers = handlers
        self.registry = registry
        self.turns = turns
        self._events = events
        self._operations: set[Operation] = set()
        self._refusal: LlmuxdError | None = None

    async def stop(self, refusal: LlmuxdError) -> None:
        """Refuses every request from now on, and returns once those under way are answered."""
        self._refusal = refusal
        for operation in self._operations:
            operation.refuse(refusal)
        if self._operations:
            await asyncio.wait([operation.task for operation in self._operations])

    def dispatch(
        self, caller: Caller, method: str, params: Params, weight: int, respond: Callable[[Answer], None]
    ) -> None:
        """`weight` is the most memory that `params` can take. It is charged until the answer."""
        charge = self.turns.charge(self.registry.origin(caller, params))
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

        def on_done(operation: Operation, task: asyncio.Future[Answer]) -> None:
            self._operations.remove(operation)
            caller.operations.remove(operation)
            finish(task.result())

        try:
            result = self._call(caller, method, params, charge, size)
        except Exception as error:
            finish(as_error(error))
            return
        if isinstance(result, Operation):
            charge.resize(size)
            self._operations.add(result)
            caller.operations.add(result)
            result.task.add_done_callback(functools.partial(on_done, result))
        else:
            finish(result)

    def _call(
        self, caller: Caller, method: str, params: Params, charge: Charge, size: int
    ) -> Answer | Operation:
        if self._refusal:
            return self._refusal
        signature = self._signatures.get(method)
        if signature is None:
            message = f"there is no method {method[:64]!r}; the methods are {', '.join(self._signatures)}"
            raise LlmuxdError(Code.UNKNOWN_METHOD, message)
        checked = check_params(params, *signature)
        if method not in _ALWAYS_SERVED or (method in _ANSWERED_LATER and len(caller.operations) > _FEW):
            self.turns.hold(charge, size)
        return self._handlers[method](caller, checked)
