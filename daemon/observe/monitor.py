"""Watches the board and the engine while there is work, and applies the degradation level."""

import asyncio
import logging

from llmuxd.board import service_manager
from llmuxd.board.survey import Board
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.observe.governor import LOW_SCORE, Governor, health_score
from llmuxd.daemon.observe.status_file import StatusFile
from llmuxd.daemon.runtime.models import Models
from llmuxd.daemon.runtime.residency import Residency
from llmuxd.daemon.runtime.scheduler.job import count_turns
from llmuxd.daemon.runtime.scheduler.scheduler import Scheduler
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.protocol.status import Health

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_PING_RETRY_SECONDS = 0.1


class Monitor:
    def __init__(
        self,
        shared: Shared,
        models: Models,
        residency: Residency,
        governor: Governor,
        events: EventLog,
        status_file: StatusFile,
        activity: asyncio.Event,
    ) -> None:
        self._driver, self._disk, self._counters = shared.driver, shared.disk, shared.counters
        self._models = models
        self._residency = residency
        self._activity = activity
        self.governor = governor
        self._events = events
        self._status_file = status_file
        self.board = Board()
        self._loop = asyncio.get_running_loop()
        self._reported = ("ok", 0, False, False)

    def start(self) -> None:
        self.check()
        if interval := service_manager.watchdog_interval():
            self._ping(interval)

    def _ping(self, interval: float) -> None:
        stalled = self._driver.stalled
        if not stalled:
            service_manager.notify("WATCHDOG=1")
        # After a missed ping, a whole interval more would bring the next just as the watchdog fires.
        self._loop.call_later(
            min(interval, _PING_RETRY_SECONDS) if stalled else interval, self._ping, interval
        )

    async def run(self) -> None:
        """An idle, healthy daemon is not checked."""
        while True:
            await self._activity.wait()
            await asyncio.sleep(_CHECK_SECONDS)
            self._activity.clear()
            self.check()

    def check(self) -> Health:
        disk, governor = self._disk, self.governor
        disk_stalled, is_scarce = bool(disk and disk.stalled), self._residency.is_memory_scarce()
        governor.update(self.board.strain())
        scores = {scheduler: self._score(scheduler) for scheduler in self._driver.schedulers}
        is_degraded = governor.level or disk_stalled or is_scarce
        state = "stalled" if self._driver.stalled else "degraded" if is_degraded else "ok"
        health: Health = {
            "state": state,
            "score": 0 if state == "stalled" else min(scores.values(), default=100),
            "cause": "disk" if disk_stalled else "memory" if is_scarce else governor.cause,
        }
        for runtime in self._models.runtimes:
            runtime.scheduler.pace.level = governor.level
            runtime.scheduler.admission.defer_long_background = scores.get(runtime.scheduler, 100) < LOW_SCORE
        self._status_file.update(health, governor.level)
        if (state, governor.level, disk_stalled, is_scarce) != self._reported:
            self._reported = (state, governor.level, disk_stalled, is_scarce)
            self._report(health)
        if (
            is_degraded
            or self._driver.state != "idle"
            or (disk and (disk.reads.pending or disk.writes.pending))
        ):
            self._activity.set()
        return health

    def _score(self, scheduler: Scheduler) -> int:
        pool = scheduler.cache.pool
        return health_score(
            max(0, pool.unpromised_blocks) / pool.total_blocks,
            pool.fragmentation,
            self._counters.prompt_allocation.percentiles()["p95_ms"] / 1000 / scheduler.allocator.block_worth,
            count_turns(scheduler.admission.waiting),
        )

    def _report(self, health: Health) -> None:
        level, is_bad = self.governor.level, health["state"] != "ok"
        text = f"{health['state']}, level {level}" + (f" ({health['cause']})" if health["cause"] else "")
        self._events.add("health changed", is_bad, state=health["state"], level=level, cause=health["cause"])
        log.log(logging.WARNING if is_bad else logging.INFO, "health: %s", text)
        service_manager.notify(f"STATUS=Serving: {text}")

    def stop(self) -> None:
        self._status_file.remove()
