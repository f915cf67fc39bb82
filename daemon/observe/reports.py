"""The methods that describe the daemon: hello, status, metrics and diagnostics."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field

from llmuxd.board.memory import process_memory
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.timings import Latencies
from llmuxd.daemon.config import Config, state_directory
from llmuxd.daemon.conversation.operation import Caller, Result
from llmuxd.daemon.conversation.registry import Registry
from llmuxd.daemon.conversation.services import Handler
from llmuxd.daemon.conversation.turn_queue import TurnQueue
from llmuxd.daemon.memory.buffers import BufferBudget
from llmuxd.daemon.observe.monitor import Monitor
from llmuxd.daemon.observe.prometheus import render_metrics
from llmuxd.daemon.runtime.loading import Loaded
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.runtime.scheduler.job import count_turns
from llmuxd.protocol import status as shapes
from llmuxd.protocol.version import PROTOCOL, VERSION

_SNAPSHOTS = 4
_SNAPSHOT_GAP_SECONDS = 1.0  # a burst of refusals is one fault, and its first picture is the telling one


@dataclass
class Reports:
    config: Config
    loaded: Loaded
    uptime: Callable[[], float]
    driver: Driver
    desk: TurnQueue
    registry: Registry
    budget: BufferBudget
    monitor: Monitor
    latencies: Latencies
    events: EventLog
    count_connections: Callable[[], int] = int
    _snapshots: deque[shapes.PoolSnapshot] = field(default_factory=lambda: deque(maxlen=_SNAPSHOTS))

    @property
    def handlers(self) -> dict[str, Handler]:
        return {
            "hello": lambda caller, params: self._hello(),
            "status": lambda caller, params: dict(self.status()),
            "metrics": lambda caller, params: {"text": render_metrics(self.status(), self.latencies)},
            "diagnostics": lambda caller, params: dict(self._diagnostics(caller)),
        }

    def _hello(self) -> Result:
        return {
            "protocol": PROTOCOL,
            "version": VERSION,
            "model": self.loaded.name,
            "context": self.loaded.window,
            "limits": asdict(self.loaded.plan.limits),
            "tools": self.loaded.template.takes_tools,
        }

    def status(self) -> shapes.Status:
        sessions = list(self.registry)
        resident, peak = process_memory()
        return {
            "version": VERSION,
            "model": self.loaded.name,
            "uptime_s": self.uptime(),
            "health": self.monitor.check(),
            "level": self.monitor.governor.level,
            "sessions": {
                "open": len(sessions),
                "named": sum(session.name is not None for session in sessions),
                "active": sum(bool(session.operations) for session in sessions),
                "connections": self.count_connections(),
            },
            "memory": {
                "budget_bytes": self.loaded.plan.budget,
                "resident_bytes": resident,
                "peak_bytes": peak,
                "buffered_bytes": self.budget.used,
                "buffer_limit_bytes": self.budget.limit,
                "plan": self.loaded.plan.rows,
            },
            "kv": self._kv(),
            "scheduler": self._scheduler(),
            "latency": self.latencies.summary(),
            "board": self.monitor.board.describe(),
        }

    def _kv(self) -> shapes.Kv:
        scheduler, desk = self.driver.scheduler, self.desk
        cache = scheduler.cache
        pool, disk = cache.pool, cache.disk
        prompt_tokens = max(1, desk.prompt_tokens)
        return {
            "type": self.loaded.shape.kv_type,
            "alignment": self.loaded.kv_alignment,
            "block_tokens": pool.block_tokens,
            "total_blocks": pool.total_blocks,
            "active_blocks": pool.active_blocks,
            "cached_blocks": pool.used_blocks - pool.active_blocks,
            "free_blocks": pool.free_blocks,
            "shared_blocks": sum(block.references > 1 for block in pool.blocks()),
            "reserved_blocks": pool.reserved_blocks,
            "fragmentation": pool.fragmentation,
            "sequences": len(pool.lanes),
            "blocks_per_sequence": sum(len(lane.blocks) for lane in pool.lanes) / max(1, len(pool.lanes)),
            "memory_hit_rate": (desk.cached_tokens - desk.restored_tokens) / prompt_tokens,
            "disk_hit_rate": desk.restored_tokens / prompt_tokens,
            "prompt_allocation_p95_ms": scheduler.allocator.prompt_allocation.percentiles()["p95_ms"],
            "decode_allocation_p95_ms": scheduler.allocator.decode_allocation.percentiles()["p95_ms"],
            "release_delay_p95_ms": scheduler.release_delay.percentiles()["p95_ms"],
            "allocation_failures": scheduler.allocator.failures,
            "evicted_blocks": cache.evicted_blocks,
            "disk": disk.state if disk else "off",
            "disk_blocks": disk.block_count if disk else 0,
            "disk_bytes": disk.size if disk else 0,
            "disk_errors": disk.errors if disk else 0,
            "bytes_written": disk.bytes_written if disk else 0,
            "write_allowance_bytes": disk.allowance.balance() if disk else 0,
        }

    def _scheduler(self) -> shapes.Scheduler:
        scheduler = self.driver.scheduler
        admission, counters = scheduler.admission, scheduler.counters
        return {
            "state": self.driver.state,
            "threads": scheduler.pace.threads,
            "running": count_turns(admission.running),
            "waiting": count_turns(admission.waiting),
            "steps": counters.steps,
            "batch_tokens": counters.batch_tokens,
            "suspensions": admission.suspensions,
            "interruptions": counters.interruptions,
            "prompt_tokens": counters.prompt_tokens,
            "cached_tokens": self.desk.cached_tokens,
            "completion_tokens": counters.completion_tokens,
            "guessed_tokens": counters.guessed_tokens,
            "accepted_guesses": counters.accepted_guesses,
            "turns": dict(self.desk.outcomes),
        }

    def take_snapshot(self, reason: str, asked_blocks: int) -> None:
        now = self.uptime()
        if self._snapshots and now - self._snapshots[-1]["uptime_s"] < _SNAPSHOT_GAP_SECONDS:
            return
        self.events.add("allocation failed", True, reason=reason)
        lanes: list[dict[str, int | str]] = [
            {
                "uid": lane.uid,
                "blocks": len(lane.blocks),
                "tokens": len(lane.tokens),
                "state": "active" if lane.active else "cached",
            }
            for lane in self.driver.scheduler.cache.pool.lanes
        ]
        self._snapshots.append(
            {
                "uptime_s": now,
                "reason": reason,
                "asked_blocks": asked_blocks,
                "kv": self._kv(),
                "sequences": lanes,
            }
        )

    def _diagnostics(self, caller: Caller) -> shapes.Diagnostics:
        pool = self.driver.scheduler.cache.pool
        marks = (
            "S" if block.references > 1 else "A" if block.active_references else "c"
            for block in pool.blocks()
        )

        def may_see(fields: Mapping[str, object]) -> bool:
            return caller.is_operator or fields.get("uid", caller.uid) == caller.uid

        serial = self.config.serial
        return {
            "setup": {
                "pid": os.getpid(),
                "uid": os.geteuid(),
                "state_dir": str(state_directory(self.config)),
                "serial": str(serial.absolute()) if serial else None,
            },
            "events": [event for event in self.events.recent() if may_see(event["fields"])],
            "snapshots": [
                {**snapshot, "sequences": [lane for lane in snapshot["sequences"] if may_see(lane)]}
                for snapshot in self._snapshots
            ],
            "pool_map": "".join(marks) + "." * pool.free_blocks,
        }
