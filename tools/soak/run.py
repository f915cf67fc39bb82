"""Drives a daemon with the simulated apps until the run is over or a promise is broken."""

import asyncio
import itertools
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llmuxd.protocol.status import Status
from llmuxd.tools.soak.app import App
from llmuxd.tools.soak.gauges import Gauges, Reading
from llmuxd.tools.soak.link import Link, Tally, require
from llmuxd.tools.soak.script import Script

APPS = 100
# Mostly a few apps are busy and find their KV in the pool. In a storm all are, and hardly any does.
_BUSY_APPS = 12
_TURNS_BETWEEN_STORMS = 10_000
_WARM_UP_GRAMMARS = 300
_POLL_SECONDS = 0.25
_HANG_SECONDS = 120
_PROGRESS_LINES = 20


@dataclass(frozen=True)
class Length:
    """One of the two is given."""

    seconds: float | None = None
    turns: int | None = None


@dataclass(frozen=True)
class Outcome:
    seconds: float
    tally: Tally
    gauges: Gauges
    before: Reading
    after: Reading
    status: Status  # once every app has left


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


class Run:
    def __init__(self, socket: Path, pid: int, length: Length, seed: int, say: Callable[[str], None]) -> None:
        self._socket = socket
        self._length = length
        self._seed = seed
        self._say = say
        self._gauges = Gauges(pid)
        self._tally = Tally(self._fail)
        self._stop = asyncio.Event()
        self._floor = asyncio.Semaphore(_BUSY_APPS)
        self._faults: list[Exception] = []
        self._started = time.monotonic()

    def _fail(self, fault: Exception) -> None:
        self._faults.append(fault)
        if len(self._faults) == 1:
            self._main.cancel()

    async def outcome(self) -> Outcome:
        """Raises the first fault that is seen."""
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._stop.set)
        self._main = asyncio.ensure_future(self._drive())
        try:
            return await self._main
        except asyncio.CancelledError:
            if self._faults:
                raise self._faults[0] from None
            raise

    async def _drive(self) -> Outcome:
        self._watcher = await Link.open(self._socket, self._tally)
        with_tools = (await self._watcher.call("hello"))["tools"]
        await self._fill_grammar_cache()
        self._gauges.record(0, 0)
        before = self._gauges.readings[0]
        apps = [
            App(self._socket, self._tally, f"{self._seed}/{number}", with_tools, self._stop)
            for number in range(APPS)
        ]
        tasks = [asyncio.ensure_future(self._run_app(app)) for app in apps]
        storms = asyncio.ensure_future(self._raise_storms())
        await self._watch(tasks)
        storms.cancel()
        seconds, status = time.monotonic() - self._started, await self._settled_status()
        after = self._gauges.read(self._tally.turns)
        await self._watcher.hang_up()
        return Outcome(seconds, self._tally, self._gauges, before, after, status)

    async def _fill_grammar_cache(self) -> None:
        """On a slow model the apps would take hours to, and that would look like a leak."""
        script = Script(self._seed)
        for _ in range(_WARM_UP_GRAMMARS):
            # The grammar forces the one token, so the model computes nothing.
            await self._watcher.call("generate", prompt="-", **script.constraint() | {"max_tokens": 1})
        self._tally.turns = 0
        self._tally.outcomes.clear()

    async def _raise_storms(self) -> None:
        for turns in itertools.count(0, _TURNS_BETWEEN_STORMS):
            while self._tally.turns < turns:
                await asyncio.sleep(_POLL_SECONDS)
            self._tally.actions["storm"] += 1
            for _ in range(APPS - _BUSY_APPS):
                self._floor.release()
            await asyncio.sleep(_POLL_SECONDS)
            await asyncio.gather(*(self._floor.acquire() for _ in range(APPS - _BUSY_APPS)))

    async def _run_app(self, app: App) -> None:
        try:
            await app.run(self._floor)
        except Exception as error:
            self._fail(error)

    async def _status(self) -> Status:
        call = self._watcher.call("status")
        await asyncio.wait([call.ended], timeout=_HANG_SECONDS)
        require(call.ended.done(), f"status to answer within {_HANG_SECONDS} s")
        status: Status = await call
        return status

    async def _watch(self, apps: list["asyncio.Task[None]"]) -> None:
        tally, lines = self._tally, 0
        work, worked_at = (0, 0), time.monotonic()
        while not all(app.done() for app in apps):
            await asyncio.sleep(_POLL_SECONDS)
            status, now, progress = await self._status(), time.monotonic(), self._progress()
            if not self._stop.is_set():
                self._gauges.record(progress, tally.turns)
            if progress >= 1:
                self._stop.set()
            # A request that is never answered holds up its app, and so shows here at the end.
            if work != (work := (tally.turns, status["scheduler"]["steps"])):
                worked_at = now
            require(now - worked_at < _HANG_SECONDS, "every request to be answered", held(status), status)
            if lines < (lines := int(min(1, progress) * _PROGRESS_LINES)):
                reading = self._gauges.read(tally.turns)
                self._say(
                    f"{now - self._started:7.0f} s {tally.turns:9} turns "
                    f"{reading.private_bytes // 1024:8} KiB private "
                    f"{reading.descriptors:4} descriptors {reading.threads:3} threads"
                )

    def _progress(self) -> float:
        if self._length.seconds:
            return (time.monotonic() - self._started) / self._length.seconds
        return self._tally.turns / (self._length.turns or 1)

    async def _settled_status(self) -> Status:
        deadline = time.monotonic() + _HANG_SECONDS
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            status = await self._status()
            if (not held(status) and status["scheduler"]["state"] == "idle") or time.monotonic() > deadline:
                return status
