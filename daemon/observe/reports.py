"""The methods that describe the daemon: hello, status, metrics and diagnostics. They load nothing."""

import os
from collections.abc import Callable, Mapping, Sized
from dataclasses import asdict, dataclass

from llmuxd.board.memory import process_memory, resident_file_bytes
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.config import state_directory
from llmuxd.daemon.conversation.operation import Caller, Result
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.turn_stats import TurnStats
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.observe.monitor import Monitor
from llmuxd.daemon.observe.pool_reports import PoolReports
from llmuxd.daemon.observe.prometheus import render_metrics
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.runtime.residency import Residency
from llmuxd.daemon.runtime.scheduler.job import count_turns
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.protocol import status as shapes
from llmuxd.protocol.version import PROTOCOL, VERSION


@dataclass
class Reports:
    shared: Shared
    models: Models
    residency: Residency
    registry: Registry
    connections: Sized
    budget: BufferBudget
    monitor: Monitor
    pools: PoolReports
    stats: TurnStats
    events: EventLog
    uptime: Callable[[], float]

    def hello(self) -> Result:
        default = self.models.default.blueprint
        return {
            "protocol": PROTOCOL,
            "version": VERSION,
            "model": default.file.name,
            "context": default.window,
            "limits": asdict(default.plan.limits),
            "tools": default.kind == "chat" and default.template.takes_tools,
        }

    def metrics(self) -> Result:
        return {"text": render_metrics(self.status(), self.stats.latencies)}

    def status(self) -> shapes.Status:
        sessions, default = list(self.registry), self.models.default
        latest = {runtime.name: runtime for runtime in (default, *self.models.runtimes)}
        return {
            "version": VERSION,
            "model": default.name,
            "models": [self._model(runtime) for runtime in latest.values()],
            "sleep": self.residency.describe(),
            "uptime_s": self.uptime(),
            "health": self.monitor.check(),
            "level": self.monitor.governor.level,
            "sessions": {
                "open": len(sessions),
                "named": sum(session.name is not None for session in sessions),
                "active": sum(bool(session.operations) for session in sessions),
                "connections": len(self.connections),
            },
            "memory": self._memory(),
            "kv": self.pools.kv(),
            "scheduler": self._scheduler(),
            "latency": self.stats.latencies.summary(),
            "board": self.monitor.board.describe(),
        }

    def _model(self, runtime: ModelRuntime) -> shapes.ModelStatus:
        admission = runtime.scheduler.admission
        unprepared = [each for each in self.models.waiters if each.need is Need.TURN]
        state = "reclaimable" if runtime.is_lent else "loaded" if runtime.has_weights else "unloaded"
        return {
            "name": runtime.name,
            "default": runtime is self.models.default,
            "state": "loading" if runtime.is_loading else state,
            "context": runtime.blueprint.window,
            "pool_tokens": runtime.pool_tokens,
            "leased_bytes": runtime.lease.total if runtime.lease else 0,
            "running": count_turns(admission.running),
            "waiting": count_turns(admission.waiting)
            + sum(each.file.name == runtime.name for each in unprepared),
            "loads": runtime.loads,
            "load_ms": round(runtime.load_seconds * 1000, 3),
        }

    def _memory(self) -> shapes.Memory:
        resident, peak = process_memory()
        plan, runtimes = self.models.plan, self.models.resident
        lent = sum(memory.reclaimable_bytes for runtime in runtimes for memory in runtime.memories)
        mapped = sum(runtime.mapped_bytes for runtime in runtimes)
        return {
            # With no --memory, it is as much as the models have needed.
            "budget_bytes": self.shared.config.memory or self.models.most_planned,
            "resident_bytes": resident,
            "peak_bytes": peak,
            "reclaimable_bytes": lent + (mapped and min(mapped, resident_file_bytes())),
            "buffered_bytes": self.budget.used,
            "buffer_limit_bytes": self.budget.limit,
            "plan": plan.rows,
        }

    def _scheduler(self) -> shapes.Scheduler:
        counters, pace = self.shared.counters, self.models.default.scheduler.pace
        admissions = [runtime.scheduler.admission for runtime in self.models.runtimes]
        unprepared = sum(waiter.need is Need.TURN for waiter in self.models.waiters)
        return {
            "state": self.shared.driver.state,
            "threads": min(self.shared.driver.cpu.threads or pace.threads, pace.threads),
            "max_threads": pace.full_threads,
            "cpu_percent": self.shared.config.cpu_percent,
            "running": sum(count_turns(admission.running) for admission in admissions),
            "waiting": sum(count_turns(admission.waiting) for admission in admissions) + unprepared,
            "steps": counters.steps,
            "batch_tokens": counters.batch_tokens,
            "suspensions": counters.suspensions,
            "interruptions": counters.interruptions,
            "prompt_tokens": counters.prompt_tokens,
            "cached_tokens": self.stats.cached_tokens,
            "completion_tokens": counters.completion_tokens,
            "guessed_tokens": counters.guessed_tokens,
            "accepted_guesses": counters.accepted_guesses,
            "turns": dict(self.stats.outcomes),
        }

    def diagnostics(self, caller: Caller) -> shapes.Diagnostics:
        def may_see(fields: Mapping[str, object]) -> bool:
            return caller.is_operator or fields.get("uid", caller.uid) == caller.uid

        config = self.shared.config
        return {
            "setup": {
                "pid": os.getpid(),
                "uid": os.geteuid(),
                "state_dir": str(state_directory(config)),
                "serial": str(config.serial.absolute()) if config.serial else None,
            },
            "events": [event for event in self.events.recent() if may_see(event["fields"])],
            "snapshots": [
                {**snapshot, "sequences": [lane for lane in snapshot["sequences"] if may_see(lane)]}
                for snapshot in self.pools.snapshots
            ],
            "pool_map": self.pools.pool_map(),
        }
