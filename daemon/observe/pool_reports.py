"""Describes the KV pools, and keeps a picture of them at each refusal for memory."""

from collections import deque
from collections.abc import Callable

from llmuxd.daemon.common.counters import Counters
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.common.timings import Timing
from llmuxd.daemon.conversation.turn_stats import TurnStats
from llmuxd.daemon.runtime.kv.disk import DiskTier
from llmuxd.daemon.runtime.kv.pool import Pool
from llmuxd.daemon.runtime.loading import Blueprint
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.protocol import status as shapes

_SNAPSHOTS = 4
_SNAPSHOT_GAP_SECONDS = 1.0  # a burst of refusals is one fault, and its first picture is the telling one


def _p95(timing: Timing) -> float:
    return timing.percentiles()["p95_ms"]


class PoolReports:
    def __init__(
        self,
        default: Blueprint,
        driver: Driver,
        disk: DiskTier | None,
        counters: Counters,
        stats: TurnStats,
        events: EventLog,
        uptime: Callable[[], float],
    ) -> None:
        self._kv_type = default.shape.kv_type
        self._block_tokens = default.lease.needs.block_tokens
        self._driver = driver
        self._disk = disk
        self._default_uses_disk = default.lease.needs.uses_disk
        self._counters = counters
        self._stats = stats
        self._events = events
        self._uptime = uptime
        self.snapshots: deque[shapes.PoolSnapshot] = deque(maxlen=_SNAPSHOTS)

    @property
    def _pools(self) -> list[Pool]:
        pools = (scheduler.cache.pool for scheduler in self._driver.schedulers)
        return [pool for pool in pools if pool.policy.keeps_state]

    def kv(self) -> shapes.Kv:
        pools, disk, stats, counters = self._pools, self._disk, self._stats, self._counters
        lanes = [lane for pool in pools for lane in pool.lanes]
        total, used = sum(pool.total_blocks for pool in pools), sum(pool.used_blocks for pool in pools)
        active = sum(pool.active_blocks for pool in pools)
        prompt_tokens = max(1, stats.prompt_tokens)
        uses_disk = self._default_uses_disk or any(each.cache.disk for each in self._driver.schedulers)
        return {
            "type": self._kv_type,
            "alignment": counters.kv_alignment,
            "block_tokens": self._block_tokens,
            "total_blocks": total,
            "active_blocks": active,
            "cached_blocks": used - active,
            "free_blocks": total - used,
            "shared_blocks": sum(block.references > 1 for pool in pools for block in pool.blocks()),
            "reserved_blocks": sum(pool.reserved_blocks for pool in pools),
            "fragmentation": max((pool.fragmentation for pool in pools), default=0.0),
            "sequences": len(lanes),
            "blocks_per_sequence": sum(len(lane.blocks) for lane in lanes) / max(1, len(lanes)),
            "memory_hit_rate": (stats.cached_tokens - stats.restored_tokens) / prompt_tokens,
            "disk_hit_rate": stats.restored_tokens / prompt_tokens,
            "prompt_allocation_p95_ms": _p95(counters.prompt_allocation),
            "decode_allocation_p95_ms": _p95(counters.decode_allocation),
            "release_delay_p95_ms": _p95(counters.release_delay),
            "allocation_failures": counters.allocation_failures,
            "evicted_blocks": counters.evicted_blocks,
            "disk": disk.state if disk and uses_disk else "off",
            "disk_blocks": disk.block_count if disk else 0,
            "disk_bytes": disk.size if disk else 0,
            "disk_errors": disk.errors if disk else 0,
            "bytes_written": disk.bytes_written if disk else 0,
            "write_allowance_bytes": disk.allowance.balance() if disk else 0,
        }

    def pool_map(self) -> str:
        def marks(pool: Pool) -> str:
            used = (
                "S" if each.references > 1 else "A" if each.active_references else "c"
                for each in pool.blocks()
            )
            return "".join(used) + "." * pool.free_blocks

        return "".join(map(marks, self._pools))

    def take_snapshot(self, reason: str, asked_blocks: int) -> None:
        now = self._uptime()
        if self.snapshots and now - self.snapshots[-1]["uptime_s"] < _SNAPSHOT_GAP_SECONDS:
            return
        self._events.add("allocation failed", True, reason=reason)
        lanes: list[dict[str, int | str]] = [
            {
                "uid": lane.key.uid,
                "blocks": len(lane.blocks),
                "tokens": len(lane.tokens),
                "state": "active" if lane.active else "cached",
            }
            for pool in self._pools
            for lane in pool.lanes
        ]
        self.snapshots.append(
            {
                "uptime_s": now,
                "reason": reason,
                "asked_blocks": asked_blocks,
                "kv": self.kv(),
                "sequences": lanes,
            }
        )
