"""The one thread that calls the llama context."""

import asyncio
import os
import queue
import threading
from collections.abc import Callable

from llmuxd.daemon.runtime.engine.context import Context
from llmuxd.daemon.runtime.engine.step import Outcome, Step, StepResult

OnResult = Callable[[StepResult], None]

_NICENESS = 10


class EngineThread:
    """Runs one step at a time and reports each on the event loop."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._steps: queue.SimpleQueue[tuple[Step, OnResult]] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="engine", daemon=True).start()

    def start(self, step: Step, on_result: OnResult) -> None:
        # Set and cleared on the loop alone, so a late interrupt cannot hit the next step.
        self._context.set_interrupted(False)
        self._context.needed_back = False
        self._steps.put((step, on_result))

    def call_back(self) -> None:
        """Has the running step end with the token that it is on."""
        self._context.needed_back = True

    def interrupt(self) -> None:
        self._context.set_interrupted(True)

    def _serve(self) -> None:
        # On Linux this is for this thread and the engine's own. They keep every core busy, and at equal
        # priority the event loop would wait out their time slices before answering an abort.
        os.nice(_NICENESS)
        while True:
            self._run(*self._steps.get())

    def _run(self, step: Step, on_result: OnResult) -> None:
        try:
            result = self._context.run(step)
        except Exception as error:
            result = StepResult(Outcome.FAILED, reason=repr(error))
        self._loop.call_soon_threadsafe(on_result, result)
