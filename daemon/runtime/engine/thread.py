"""The one thread that runs steps, for every model."""

import asyncio
import os
import queue
import threading
import time
from collections.abc import Callable

from llmuxd.daemon.runtime.engine.context import Context
from llmuxd.daemon.runtime.engine.step import Outcome, Step, StepResult

OnResult = Callable[[StepResult], None]

_NICENESS = 10


class EngineThread:
    """Runs one step at a time and reports each on the event loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._steps: queue.SimpleQueue[tuple[Context, Step, OnResult]] = queue.SimpleQueue()
        thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        thread.start()
        assert thread.ident
        self._cpu_clock = time.pthread_getcpuclockid(thread.ident)

    def cpu_seconds(self) -> float:
        return time.clock_gettime(self._cpu_clock)

    def start(self, context: Context, step: Step, on_result: OnResult) -> None:
        # Set and cleared on the loop alone, so a late interrupt cannot hit the next step.
        context.set_interrupted(False)
        context.needed_back = False
        self._steps.put((context, step, on_result))

    def _serve(self) -> None:
        # On Linux this is for this thread and the engine's own. They keep every core busy, and at equal
        # priority the event loop would wait out their time slices before answering an abort.
        os.nice(_NICENESS)
        while True:
            self._run(*self._steps.get())

    def _run(self, context: Context, step: Step, on_result: OnResult) -> None:
        try:
            result = context.run(step)
        except Exception as error:
            result = StepResult(Outcome.FAILED, reason=repr(error))
        self._loop.call_soon_threadsafe(on_result, result)
