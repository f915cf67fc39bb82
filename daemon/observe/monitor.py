"""Watches the board and the engine while there is work, and applies the degradation level."""

import asyncio
import logging

from llmuxd.board import service_manager
from llmuxd.board.survey import Board
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.observe.governor import LOW_SCORE, Governor, health_score
from llmuxd.daemon.observe.status_file import StatusFile
from llmuxd.daemon.runtime.scheduler.driver import Driver
from llmuxd.daemon.runtime.scheduler.job import count_turns
from llmuxd.protocol.status import Health

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1.0
_PING_RETRY_SECONDS = 0.1


class Monitor:
    def __init__(self, driver: Driver, governor: Governor, events: EventLog, status_file: StatusFile) -> None:
        self._driver = driver
        self.governor = governor
        self._events = events
        self._status_file = status_file
        self.board = Board()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._reported = ("ok", 0, False)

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

    def watch(self) -> None:
        """Checks again in a second. An idle, healthy daemon does not poll."""
        if self._timer is None:
            self._timer = self._loop.call_later(_CHECK_SECONDS, self._tick)

    def _tick(self) -> None:
        self._timer = None
        self.check()

    def check(self) -> Health:
        scheduler, governor = self._driver.scheduler, self.governor
        pool, disk, room = scheduler.cache.pool, scheduler.cache.disk, scheduler.allocator
        disk_stalled = bool(disk and disk.stalled)
        governor.update(self.board.strain())
        score = health_score(
            max(0, pool.unpromised_blocks) / pool.total_blocks,
            pool.fragmentation,
            room.prompt_allocation.percentiles()["p95_ms"] / 1000 / room.block_worth,
            count_turns(scheduler.admission.waiting),
        )
        state = "stalled" if self._driver.stalled else "degraded" if governor.level or disk_stalled else "ok"
        health: Health = {
            "state": state,
            "score": 0 if state == "stalled" else score,
            "cause": "disk" if disk_stalled else governor.cause,
        }
        scheduler.pace.level = governor.level
        scheduler.admission.defer_long_background = score < LOW_SCORE
        self._status_file.update(health, governor.level)
        if (state, governor.level, disk_stalled) != self._reported:
            self._reported = (state, governor.level, disk_stalled)
            self._report(health)
        if (
            governor.level
            or self._driver.state != "idle"
            or (disk and (disk.reads.pending or disk.writes.pending))
        ):
            self.watch()
        return health

    def _report(self, health: Health) -> None:
        level, is_bad = self.governor.level, health["state"] != "ok"
        text = f"{health['state']}, level {level}" + (f" ({health['cause']})" if health["cause"] else "")
        self._events.add("health changed", is_bad, state=health["state"], level=level, cause=health["cause"])
        log.log(logging.WARNING if is_bad else logging.INFO, "health: %s", text)
        service_manager.notify(f"STATUS=Serving: {text}")

    def stop(self) -> None:
        self._status_file.remove()
