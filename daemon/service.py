"""Wires the daemon's parts together, serves until told to stop, and stops cleanly."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

from llmuxd.board import service_manager
from llmuxd.daemon.common.errors import log_fault
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.timings import Latencies
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.config import Config
from llmuxd.daemon.conversation.chat import TurnMethods
from llmuxd.daemon.conversation.choice import Chooser
from llmuxd.daemon.conversation.edits import EditMethods
from llmuxd.daemon.conversation.generation import Generator
from llmuxd.daemon.conversation.history_store import HistoryStore
from llmuxd.daemon.conversation.lifecycle import LifecycleMethods
from llmuxd.daemon.conversation.operation import Answer, Caller, Result
from llmuxd.daemon.conversation.places import Places
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.conversation.window import Windows
from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.memory.plan import GRAMMAR_CACHE_BYTES
from llmuxd.daemon.memory.shares import Shares, promising
from llmuxd.daemon.observe.governor import Governor
from llmuxd.daemon.observe.monitor import Monitor
from llmuxd.daemon.observe.reports import Reports
from llmuxd.daemon.observe.status_file import StatusFile
from llmuxd.daemon.runtime.engine.context import BATCH_TOKENS
from llmuxd.daemon.runtime.engine.sampler import Sampler
from llmuxd.daemon.runtime.engine.thread import EngineThread
from llmuxd.daemon.runtime.kv.cache import KvCache
from llmuxd.daemon.runtime.kv.pool import Pool
from llmuxd.daemon.runtime.kv.spill import Spiller
from llmuxd.daemon.runtime.loading import Loaded
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.runtime.scheduler.pace import Pace
from llmuxd.daemon.runtime.scheduler.scheduler import Scheduler
from llmuxd.daemon.server.dispatch import Dispatcher
from llmuxd.daemon.server.server import Server, app_connections
from llmuxd.daemon.server.signatures import signatures
from llmuxd.daemon.storage.opening import Storage
from llmuxd.protocol.errors import Code, LlmuxdError

log = logging.getLogger(__name__)

_MAX_RUNNING = 16
_STOP_SECONDS = 20.0
_INTERNAL_ERROR_EXIT = 70


class Service:
    def __init__(self, config: Config, loaded: Loaded, socket_path: Path) -> None:
        self._config = config
        self._loaded = loaded
        self._started = time.monotonic()
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._warned_at = float("-inf")
        limits = loaded.plan.limits
        self._events = events = EventLog(self._uptime)
        latencies = Latencies()
        budget = BufferBudget(limits.buffer_bytes)
        self._storage = Storage(config, loaded)
        self._driver = driver = Driver(self._build_scheduler(), EngineThread(loaded.context))
        desk = TurnQueue(driver, budget, latencies, limits.queued_turns)
        self._services = services = self._build_services(desk, budget, latencies)
        status_file = StatusFile(Path(os.environ.get("RUNTIME_DIRECTORY") or socket_path.parent) / "status")
        self._monitor = monitor = Monitor(
            driver, Governor(time.monotonic, config.first_text_target_ms), events, status_file
        )
        reports = Reports(
            config, loaded, self._uptime, driver, desk, services.registry, budget, monitor, latencies, events
        )
        handlers = (
            reports.handlers
            | LifecycleMethods(services).handlers
            | EditMethods(services).handlers
            | TurnMethods(services).handlers
        )
        self._dispatcher = Dispatcher(
            signatures(limits, loaded.window), handlers, services.registry, desk, events
        )
        places = self._shares(app_connections(limits), "connections_per_client")
        self._server = Server(
            limits, places, budget, self._dispatcher, events, services.registry.on_disconnect
        )

        reports.count_connections = self._server.connections.__len__
        driver.on_busy = monitor.watch
        desk.on_first_text = monitor.governor.record_first_text
        desk.on_memory_refusal = driver.scheduler.allocator.on_failure = reports.take_snapshot
        self._storage.on_io_done = driver.wake
        if self._storage.disk:
            self._storage.disk.on_error = self._warn

    def _uptime(self) -> float:
        return time.monotonic() - self._started

    def _shares(self, capacity: int, per_process_key: str) -> Shares:
        """What an operator has expressly allowed one process comes before the reserves."""
        per_process = getattr(self._config.limits, per_process_key)
        if per_process_key in self._config.given:
            return promising(capacity, per_process)
        return Shares(capacity, per_process=per_process)

    def _build_scheduler(self) -> Scheduler:
        config, shape, storage = self._config, self._loaded.shape, self._storage
        lanes = shape.sequences - 1
        pool = Pool(shape.cells, lanes, config.block_tokens, self._loaded.model.can_cut)
        spiller = (
            Spiller(pool, storage.disk, storage.kv_fingerprint, config.keep_system_prompts)
            if storage.disk
            else None
        )
        # One lane is left over, so that a prefix can always be shared from cache.
        pace = Pace(shape.threads, BATCH_TOKENS, min(_MAX_RUNNING, lanes - 1))
        return Scheduler(KvCache(pool, spiller), pace, time.monotonic, shape.sequences, config.speculate)

    def _build_services(self, desk: TurnQueue, budget: BufferBudget, latencies: Latencies) -> Services:
        loaded, storage, driver = self._loaded, self._storage, self._driver
        limits, vocabulary = loaded.plan.limits, loaded.vocabulary
        workers = TextWorkers()
        windows = Windows(Prompter(loaded.template, vocabulary), loaded.window, limits.history_bytes)
        read_ahead = ReadAhead(driver, workers, windows, budget)
        keeper = HistoryStore(
            storage.transcripts,
            windows.prompter,
            workers,
            driver,
            desk,
            storage.block_writer,
            budget,
            read_ahead,
        )
        places = Places(self._shares(limits.sessions, "sessions_per_client"), limits.stored_names)
        registry = Registry(storage.ids, places, budget, keeper, self._events)
        for record in storage.records:
            registry.restore(record)
        sampler = Sampler(loaded.context)
        grammars = GrammarCache(GRAMMAR_CACHE_BYTES, limits)
        return Services(
            limits=limits,
            takes_tools=loaded.template.takes_tools,
            vocabulary=vocabulary,
            windows=windows,
            workers=workers,
            registry=registry,
            keeper=keeper,
            read_ahead=read_ahead,
            cache=driver.scheduler.cache,
            desk=desk,
            generator=Generator(
                sampler, vocabulary, grammars, latencies.token_gap, self._config.jump_forward
            ),
            chooser=Chooser(sampler, vocabulary),
        )

    async def run(self, listener: socket.socket) -> int:
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(self._on_loop_error)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop, 0)
        await self._driver.warm_up()
        # What exists now lives for good, so collections need never walk it.
        gc.freeze()
        with contextlib.ExitStack() as running:
            running.callback((await self._server.listen(listener)).close)
            if self._config.serial:
                self._start_console(running)
            self._monitor.start()
            self._events.add("started")
            log.info("serving %s on %s", self._loaded.name, listener.getsockname())
            service_manager.notify("READY=1", f"STATUS=Serving {self._loaded.name}")
            exit_code = await self._exit_code
        service_manager.notify("STOPPING=1", "STATUS=Saving sessions")
        try:
            await asyncio.wait_for(self._shut_down(save_kv=exit_code == 0), _STOP_SECONDS)
        except asyncio.TimeoutError:
            log.warning("stopping before all KV was saved; the rest will be recomputed")
        self._monitor.stop()
        log.info("stopped")
        return exit_code

    def _start_console(self, running: contextlib.ExitStack) -> None:
        # Imported here, so that a daemon with no console does not hold pyserial in memory.
        from llmuxd.daemon.observe.console.serial_console import SerialConsole

        operator = Caller(uid=-1, pid=os.getpid(), is_operator=True)

        async def call(method: str, params: dict[str, Any]) -> Result:
            answers: asyncio.Queue[Answer] = asyncio.Queue(1)
            self._dispatcher.dispatch(operator, method, params, 0, answers.put_nowait)
            if isinstance(answer := await answers.get(), LlmuxdError):
                raise answer
            return answer

        config = self._config
        console = SerialConsole(str(config.serial), config.serial_baud, config.serial_control, call)
        console.start()
        running.callback(console.close)

    def _stop(self, exit_code: int) -> None:
        if not self._exit_code.done():
            self._exit_code.set_result(exit_code)

    async def _shut_down(self, save_kv: bool) -> None:
        refusal = self._dispatcher.refusal = LlmuxdError(Code.SHUTTING_DOWN, "the daemon is stopping")
        self._services.read_ahead.stop()
        # Waiting ones first, or each one's end would start the next.
        for operation in sorted(self._dispatcher.operations, key=lambda operation: operation.begun):
            operation.refuse(refusal)
        while self._dispatcher.operations:
            await asyncio.sleep(0.002)
        for connection in list(self._server.connections):
            connection.close()
        cache, disk = self._services.cache, self._storage.disk
        for session in self._services.registry:
            if session.name is None:
                self._services.registry.remove(session, "shutdown")
            else:
                cache.persist(session.owner)
        if disk:
            cache.stop_writing_ahead()
            disk.erase(keep_durable=True)
            self._driver.wake()
            while (
                save_kv
                and not self._driver.stalled
                and (self._driver.state != "idle" or disk.io.arena.in_use("write") or cache.writes_due)
            ):
                await asyncio.sleep(0.002)
            disk.erase(keep_durable=True)
            disk.allowance.settle()
        await self._storage.block_writer.drain()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        error = context.get("exception")
        if isinstance(error, OSError):
            self._warn(f"{context['message']}: {error.strerror}")
        elif error:
            log_fault(error)
            self._events.add("internal error", True, type=type(error).__name__)
        # The scheduler failed halfway through a change, so only a restart can make it sound again.
        if self._driver.state == "cleanup":
            self._stop(_INTERNAL_ERROR_EXIT)

    def _warn(self, reason: str) -> None:
        """At most once in ten seconds, as these faults come in floods."""
        if self._uptime() - self._warned_at > 10:
            self._warned_at = self._uptime()
            self._events.add("warning", True, reason=reason)
            log.warning("%s", reason)
