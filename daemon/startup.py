"""From the command line to a running service."""

import asyncio
import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from llmuxd.board import service_manager
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config, load_config
from llmuxd.daemon.memory.allocator import use_one_lean_heap
from llmuxd.daemon.server.listener import bound_socket, claim_path
from llmuxd.protocol.address import checked_socket_path, daemon_socket_path
from llmuxd.protocol.errors import LlmuxdError

log = logging.getLogger(__name__)

_JOURNAL_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4, logging.INFO: 6}
_EXTEND_EVERY_SECONDS = 10
_LONGEST_LOAD_SECONDS = 1800


class _LineFormat(logging.Formatter):
    def __init__(self) -> None:
        super().__init__()
        self._to_journal = service_manager.logs_to_journal()

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_JOURNAL_PRIORITIES.get(record.levelno, 7)}>" if self._to_journal else "llmuxd: "
        return "\n".join(prefix + line for line in record.getMessage().splitlines())


def run(argv: list[str]) -> int:
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormat())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    use_one_lean_heap()
    try:
        return asyncio.new_event_loop().run_until_complete(_run(load_config(argv)))
    except StartupError as error:
        log.error("%s", error)
        return 1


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
        from llmuxd.daemon.runtime.loading import load
        from llmuxd.daemon.service import Service

        loaded = load(config)
    shape = loaded.shape
    log.info("memory plan for %s:\n%s", loaded.name, "\n".join(loaded.plan.table()))
    log.info(
        "KV: %d tokens as %s, aligned to %d bytes; window %d; %d threads",
        shape.cells,
        shape.kv_type,
        loaded.kv_alignment,
        loaded.window,
        shape.threads,
    )
    if config.check:
        return 0
    service = Service(config, loaded, path)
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
