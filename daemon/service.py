"""Builds the daemon's parts, each from those before it, serves until told to stop, and stops cleanly."""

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
from llmuxd.board.headroom import Headroom
from llmuxd.daemon.common.counters import Counters
from llmuxd.daemon.common.errors import log_fault
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.workers import TextWorkers, Worker
from llmuxd.daemon.config import Config, state_directory
from llmuxd.daemon.conversation.chat_model import ChatModels
from llmuxd.daemon.conversation.history_store import HistoryStore
from llmuxd.daemon.conversation.operation import Answer, Caller, Result
from llmuxd.daemon.conversation.places import Places
from llmuxd.daemon.conversation.read_ahead import ReadAhead
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.conversation.turn_stats import TurnStats
from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.memory.plan import GRAMMAR_CACHE_BYTES
from llmuxd.daemon.memory.shares import Charge, Shares, promising
from llmuxd.daemon.observe.governor import Governor
from llmuxd.daemon.observe.monitor import Monitor
from llmuxd.daemon.observe.pool_reports import PoolReports
from llmuxd.daemon.observe.reports import Reports
from llmuxd.daemon.observe.status_file import StatusFile
from llmuxd.daemon.runtime.engine.thread import EngineThread
from llmuxd.daemon.runtime.first_load import FirstLoad
from llmuxd.daemon.runtime.kv.store import KvStore
from llmuxd.daemon.runtime.model_loader import ModelLoader
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models
from llmuxd.daemon.runtime.residency import Residency
from llmuxd.daemon.runtime.scheduler.cpu_policy import CpuPolicy
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.runtime.scheduler.scheduler import Mode
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.daemon.server.connection import Connection
from llmuxd.daemon.server.dispatch import Dispatcher
from llmuxd.daemon.server.methods import handlers
from llmuxd.daemon.server.retrieval_methods import RetrievalMethods, retrieval_signatures
from llmuxd.daemon.server.server import Server, app_connections
from llmuxd.daemon.server.signatures import signatures
from llmuxd.daemon.storage.opening import Storage
from llmuxd.protocol.errors import Code, LlmuxdError

log = logging.getLogger(__name__)

_STOP_SECONDS = 20.0
_INTERNAL_ERROR_EXIT = 70


class Service:
    def __init__(self, config: Config, first: FirstLoad, socket_path: Path) -> None:
        self._config = config
        self._first_lease = first.lease
        self._started = time.monotonic()
        self._exit_code: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._warned_at = float("-inf")
        default, limits = first.blueprint, first.blueprint.plan.limits
        self._events = events = EventLog(self._uptime)
        governor = Governor(time.monotonic, config.first_text_target_ms)
        cpu, counters, activity = CpuPolicy(config.cpu_percent), Counters(), asyncio.Event()
        stats = TurnStats(governor.record_first_text, cpu.is_capped)
        self._driver = driver = Driver(EngineThread(), cpu, activity)
        storage = Storage(state_directory(config))
        self._kv_store = kv_store = KvStore(
            config,
            storage,
            first.catalog.scan(),
            (default.file, default.kv_fingerprint),
            driver.wake,
            self._warn,
        )
        pools = PoolReports(default, driver, kv_store.disk, counters, stats, events, self._uptime)

        shared = Shared(
            config, driver, Worker("loader"), TextWorkers(), kv_store.disk, counters, pools.take_snapshot
        )
        self._models = models = Models(
            ModelRuntime(default, shared, first.seconds, first.weights), first.catalog, shared
        )
        headroom = Headroom()
        loader = ModelLoader(models, shared, kv_store, headroom, events)
        budget = BufferBudget(limits.buffer_bytes)
        self._residency = residency = Residency(models, loader, shared, headroom, events, budget.drop_cache)

        turns = TurnQueue(driver, budget, stats, limits.queued_turns, pools.take_snapshot)
        self._services = services = self._build_services(shared, storage, turns, budget, stats)

        status_file = StatusFile(Path(os.environ.get("RUNTIME_DIRECTORY") or socket_path.parent) / "status")
        self._monitor = monitor = Monitor(shared, models, residency, governor, events, status_file, activity)
        connections: dict[Connection, Charge] = {}
        registry = services.registry
        reports = Reports(
            shared,
            models,
            residency,
            registry,
            connections,
            budget,
            monitor,
            pools,
            stats,
            events,
            self._uptime,
        )
        retrieval = RetrievalMethods(services, storage, budget, shared.text_workers)
        methods = signatures(limits)
        methods |= retrieval_signatures(limits, methods["generate"])
        self._dispatcher = Dispatcher(
            methods, handlers(services, reports) | retrieval.handlers(), registry, turns, events
        )
        places = self._shares(app_connections(limits), "connections_per_client")
        self._server = Server(
            limits, places, connections, budget, self._dispatcher, events, self._on_departure
        )

    def _uptime(self) -> float:
        return time.monotonic() - self._started

    def _shares(self, capacity: int, per_process_key: str) -> Shares:
        """What an operator has expressly allowed one process comes before the reserves."""
        per_process = getattr(self._config.limits, per_process_key)
        if per_process_key in self._config.given:
            return promising(capacity, per_process)
        return Shares(capacity, per_process=per_process)

    def _build_services(
        self, shared: Shared, storage: Storage, turns: TurnQueue, budget: BufferBudget, stats: TurnStats
    ) -> Services:
        models = self._models
        limits = models.plan.limits
        grammars = GrammarCache(GRAMMAR_CACHE_BYTES, limits)
        chat_models = ChatModels(
            models,
            grammars,
            stats.latencies.token_gap,
            limits.history_bytes,
            self._config.jump_forward,
        )
        read_ahead = ReadAhead(chat_models, budget)
        histories = HistoryStore(storage.transcripts, self._kv_store, models, turns, budget, read_ahead)
        places = Places(self._shares(limits.sessions, "sessions_per_client"), limits.stored_names)
        registry = Registry(storage.ids, places, budget, histories, self._events)
        for record in storage.records:
            registry.restore(record)
        return Services(limits, models, chat_models, registry, histories, read_ahead, turns)

    def _on_departure(self, caller: Caller) -> None:
        self._services.registry.on_disconnect(caller)
        self._models.end_hold(caller)

    async def run(self, listener: socket.socket) -> int:
        loop, default = asyncio.get_running_loop(), self._models.default
        loop.set_exception_handler(self._on_loop_error)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop, 0)
        await default.open(self._first_lease)
        # What exists now lives for good, so collections need never walk it.
        gc.freeze()
        with contextlib.ExitStack() as running:
            running.callback((await self._server.listen(listener)).close)
            if self._config.serial:
                self._start_console(running)
            for task in (loop.create_task(self._residency.run()), loop.create_task(self._monitor.run())):
                task.add_done_callback(self._on_task_end)
                running.callback(task.cancel)
            self._monitor.start()
            self._events.add("started")
            log.info("serving %s on %s", default.name, listener.getsockname())
            service_manager.notify("READY=1", f"STATUS=Serving {default.name}")
            exit_code = await self._exit_code
        service_manager.notify("STOPPING=1", "STATUS=Saving sessions")
        try:
            await asyncio.wait_for(self._shut_down(save_kv=exit_code == 0), _STOP_SECONDS)
        except TimeoutError:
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
        refusal = LlmuxdError(Code.SHUTTING_DOWN, "the daemon is stopping")
        self._services.read_ahead.stop()
        self._models.stop(refusal)
        await self._dispatcher.stop(refusal)
        for connection in list(self._server.connections):
            connection.close()
        for session in self._services.registry:
            if session.name is None:
                self._services.registry.remove(session, "shutdown")
        if disk := self._kv_store.disk:
            disk.erase(keep_durable=True)
            for runtime in self._models.resident if save_kv else ():
                await runtime.spill(Mode.SPILLING_DURABLE)
            disk.erase(keep_durable=True)
            disk.allowance.settle()
        await self._kv_store.drain()

    def _on_task_end(self, task: asyncio.Task[None]) -> None:
        """These tasks are meant to last, and only a restart can replace one."""
        if not task.cancelled() and (error := task.exception()):
            log_fault(error)
            self._stop(_INTERNAL_ERROR_EXIT)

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
