"""A connection that reads the daemon's status, and tells waiting from hanging."""

import asyncio
import time
from collections.abc import Awaitable

from llmuxd.protocol.status import Status
from llmuxd.tools.soak.link import Link, require

POLL_SECONDS = 0.25
_QUICK_POLL_SECONDS = 0.03
_HANG_SECONDS = 120


def held(status: Status) -> dict[str, int]:
    """All that a daemon with no clients should have given back, where it has not."""
    counts = {
        "sessions": status["sessions"]["open"],
        "connections": status["sessions"]["connections"] - 1,
        "turns": status["scheduler"]["running"] + status["scheduler"]["waiting"],
        "active blocks": status["kv"]["active_blocks"],
        "reserved blocks": status["kv"]["reserved_blocks"],
        "buffered bytes": status["memory"]["buffered_bytes"],
    }
    return {name: count for name, count in counts.items() if count}


def finished_turns(status: Status) -> int:
    return sum(status["scheduler"]["turns"].get(finish, 0) for finish in ("stop", "length"))


class Watcher:
    def __init__(self, link: Link) -> None:
        self.link = link
        self._work, self._worked_at = (0, 0, 0), time.monotonic()
        self.planned_bytes = 0  # the most seen: the plan is of the models that are in memory at the time

    async def status(self) -> Status:
        call = self.link.call("status")
        await asyncio.wait([call.ended], timeout=_HANG_SECONDS)
        require(call.ended.done(), f"status to answer within {_HANG_SECONDS} s")
        status: Status = await call
        self.planned_bytes = max(self.planned_bytes, sum(status["memory"]["plan"].values()))
        return status

    async def working_status(self) -> Status:
        """The status of a daemon that has requests to answer, and so must be getting on with them."""
        status, now = await self.status(), time.monotonic()
        work = finished_turns(status), status["scheduler"]["steps"], status["sessions"]["open"]
        if work != self._work:
            self._work, self._worked_at = work, now
        require(now - self._worked_at < _HANG_SECONDS, "every request to be answered", held(status), status)
        return status

    async def wait[T](self, awaitable: Awaitable[T]) -> T:
        """Waits for as long as the daemon is at work."""
        waited = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([waited], timeout=POLL_SECONDS))[0]:
                await self.working_status()
            return waited.result()
        finally:
            waited.cancel()

    async def idle_status(self) -> Status:
        """Once the engine has been found idle twice running, so that reading ahead has had its start."""
        idle_at_step = None
        while True:
            status = await self.working_status()
            scheduler = status["scheduler"]
            is_idle = scheduler["state"] == "idle" and not status["kv"]["active_blocks"]
            if is_idle and idle_at_step == scheduler["steps"]:
                return status
            idle_at_step = scheduler["steps"] if is_idle else None
            await asyncio.sleep(_QUICK_POLL_SECONDS)

    async def settled_status(self) -> Status:
        """Once everything has been given back, or it is plain that it will not be."""
        deadline = time.monotonic() + _HANG_SECONDS
        while True:
            await asyncio.sleep(_QUICK_POLL_SECONDS)
            status = await self.status()
            if (not held(status) and status["scheduler"]["state"] == "idle") or time.monotonic() > deadline:
                return status
