"""The llmuxd command: from the command line to a running service."""

import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from llmuxd.board import service_manager
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config, load_config
from llmuxd.daemon.memory.allocator import use_one_lean_heap
from llmuxd.daemon.observe.log_format import start_logging
from llmuxd.daemon.server.listener import bound_socket, claim_path
from llmuxd.protocol.address import checked_socket_path, daemon_socket_path
from llmuxd.protocol.errors import LlmuxdError

log = logging.getLogger(__name__)

_EXTEND_EVERY_SECONDS = 10
_LONGEST_LOAD_SECONDS = 1800


def main() -> None:
    # Until the service is up there is nothing to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # The standard library loads these if it can. They are never used here, and take 200 tokens' worth of KV.
    for name in ("ssl", "_hashlib", "bz2", "lzma", "compression", "_pickle", "_interpreters"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # Engine threads spin for each other hundreds of times a token. With OpenMP's long default, one busy
    # neighbour on their cores slows replies a hundredfold.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # The engine thread waits this long for the GIL while a worker is busy.
    sys.setswitchinterval(0.001)
    import asyncio

    start_logging()
    use_one_lean_heap()
    try:
        exit_code = asyncio.new_event_loop().run_until_complete(_run(load_config(sys.argv[1:])))
    except StartupError as error:
        log.error("%s", error)
        exit_code = 1
    # A hung engine or disk must not hold up the exit, as joining their threads would.
    os._exit(exit_code)


async def _run(config: Config) -> int:
    _pin(config)
    try:
        inherited = service_manager.inherited_listener()
        path = checked_socket_path(config.socket) if config.socket else daemon_socket_path()
    except (ValueError, LlmuxdError) as error:
        raise StartupError(getattr(error, "message", str(error))) from None
    if inherited:
        path = Path(os.fsdecode(inherited.getsockname()))
    elif not config.check:
        claim_path(path)
    with _extending_start_timeout():
        # Imported late, so that --help and a bad option need not wait for the engine.
        from llmuxd.daemon.runtime.first_load import load_default, try_step
        from llmuxd.daemon.service import Service

        first = load_default(config)
    if config.check:
        try_step(first)
        return 0
    service = Service(config, first, path)
    with contextlib.nullcontext(inherited) if inherited else bound_socket(path) as listener:
        return await service.run(listener)


def _pin(config: Config) -> None:
    """Before any thread starts, so that all of them inherit it."""
    if config.cpus:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, config.cpus)
        if missing := config.cpus - os.sched_getaffinity(0):
            raise StartupError(f"cpus names core {min(missing)}, which this process may not use")


@contextlib.contextmanager
def _extending_start_timeout() -> Iterator[None]:
    """A board can take minutes to read a model from its flash."""
    loaded = threading.Event()

    def extend() -> None:
        for _ in range(_LONGEST_LOAD_SECONDS // _EXTEND_EVERY_SECONDS):
            service_manager.notify(
                "STATUS=Loading the model", f"EXTEND_TIMEOUT_USEC={_EXTEND_EVERY_SECONDS * 9 * 10**6}"
            )
            if loaded.wait(_EXTEND_EVERY_SECONDS):
                return

    thread = threading.Thread(target=extend, daemon=True)
    thread.start()
    try:
        yield
    finally:
        loaded.set()
        thread.join()
