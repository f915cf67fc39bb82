"""Tries a model in a child process, since on some damaged files the engine ends the process."""

import contextlib
import os
import resource
import signal
import warnings
from pathlib import Path

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.memory.lending import LendableMemory
from llmuxd.daemon.memory.plan import POOL_STEP, DoesNotFitError
from llmuxd.daemon.runtime.engine.context import ContextShape
from llmuxd.daemon.runtime.engine.encoder import open_context
from llmuxd.daemon.runtime.engine.model import Model

_TRIAL_SECONDS = 120


def require_survivable(path: Path, in_use: list[LendableMemory]) -> None:
    """`in_use` is the other models' memory. A kernel may refuse a fork that it could not copy."""
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        for memory in in_use:
            stack.enter_context(memory.kept_from_children())
        # Python warns of forking beside threads. The child takes no lock but malloc's, which fork resets.
        warnings.simplefilter("ignore", DeprecationWarning)
        if not (child := os.fork()):
            try:
                signal.set_wakeup_fd(-1)
                signal.alarm(_TRIAL_SECONDS)
                os.closerange(2, resource.getrlimit(resource.RLIMIT_NOFILE)[0])
                open_context(Model(path, dry_run=True), ContextShape(POOL_STEP, 2, "f16", 1))
            finally:
                os._exit(0)
    if not os.WIFSIGNALED(status := os.waitpid(child, 0)[1]):
        return
    if os.WTERMSIG(status) == signal.SIGKILL:
        raise DoesNotFitError(f"a trial load of {path} was killed, as when the board runs out of memory")
    cause = signal.strsignal(os.WTERMSIG(status))
    raise StartupError(f"cannot load the model {path}, which may be damaged: the engine failed ({cause})")
