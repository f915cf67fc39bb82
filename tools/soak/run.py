"""Drives a daemon with the simulated apps until the run is over or a promise is broken."""

import asyncio
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from llmuxd.protocol.status import Status
from llmuxd.tools.soak.app import App
from llmuxd.tools.soak.daemon import Daemon
from llmuxd.tools.soak.gauges import Gauges, Reading
from llmuxd.tools.soak.link import Link, Tally
from llmuxd.tools.soak.script import Script
from llmuxd.tools.soak.watcher import POLL_SECONDS, Watcher

APPS = 100
# Mostly a few apps are busy and find their KV in the pool. In a storm all are, and hardly any does.
_BUSY_APPS = 12
_TURNS_BETWEEN_STORMS = 10_000
_WARM_UP_GRAMMARS = 300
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


class Run:
    def __init__(
        self,
        daemon: Daemon,
        tally: Tally,
        length: Length,
        seed: int,
        stop: asyncio.Event,
        say: Callable[[str], None],
    ) -> None:
        self._socket = daemon.socket
        self._length = length
        self._seed = seed
        self._say = say
        self._gauges = Gauges(daemon.process.pid)
        self._tally = tally
        self._stop = stop
        self._floor = asyncio.Semaphore(_BUSY_APPS)

    async def outcome(self) -> Outcome:
        self._link = await Link.open(self._socket, self._tally)
        self._watcher = Watcher(self._link)
        with_tools = (await self._link.call("hello"))["tools"]
        await self._fill_grammar_cache()
        self._started = time.monotonic()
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
        seconds, status = time.monotonic() - self._started, await self._watcher.settled_status()
        after = self._gauges.read(self._tally.turns)
        await self._link.hang_up()
        return Outcome(seconds, self._tally, self._gauges, before, after, status)

    async def _fill_grammar_cache(self) -> None:
        """On a slow model the apps would take hours to, and that would look like a leak."""
        script = Script(self._seed)
        for _ in range(_WARM_UP_GRAMMARS):
            # The grammar forces the one token, so the model computes nothing.
            await self._link.call("generate", prompt="-", **script.constraint() | {"max_tokens": 1})
        self._tally.turns = 0
        self._tally.outcomes.clear()

    async def _raise_storms(self) -> None:
        for turns in itertools.count(0, _TURNS_BETWEEN_STORMS):
            while self._tally.turns < turns:
                await asyncio.sleep(POLL_SECONDS)
            self._tally.actions["storm"] += 1
            for _ in range(APPS - _BUSY_APPS):
                self._floor.release()
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.gather(*(self._floor.acquire() for _ in range(APPS - _BUSY_APPS)))

    async def _run_app(self, app: App) -> None:
        try:
            await app.run(self._floor)
        except Exception as error:
            self._tally.on_fault(error)

    async def _watch(self, apps: list[asyncio.Task[None]]) -> None:
        tally, lines = self._tally, 0
        while not all(app.done() for app in apps):
            await asyncio.sleep(POLL_SECONDS)
            # A request that is never answered holds up its app, and so shows here at the end.
            await self._watcher.working_status()
            now, progress = time.monotonic(), self._progress()
            if not self._stop.is_set():
                self._gauges.record(progress, tally.turns)
            if progress >= 1:
                self._stop.set()
            if lines < (lines := int(min(1, progress) * _PROGRESS_LINES)):
                self._say(f"{now - self._started:7.0f} s {self._gauges.read(tally.turns)}")

    def _progress(self) -> float:
        if self._length.seconds:
            return (time.monotonic() - self._started) / self._length.seconds
        return self._tally.turns / (self._length.turns or 1)
