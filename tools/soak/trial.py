"""What the soak's trials have in common. In them the driver is the quiet app, and takes little itself."""

import asyncio
from collections.abc import Callable
from typing import Any

from llmuxd.protocol.errors import Code
from llmuxd.protocol.limits import MIB
from llmuxd.tools.soak.check import Check, judge_logs
from llmuxd.tools.soak.daemon import Daemon
from llmuxd.tools.soak.filler import Filler
from llmuxd.tools.soak.link import Link, Tally, require
from llmuxd.tools.soak.watcher import Watcher, held


class Trial:
    def __init__(
        self, daemon: Daemon, tally: Tally, seed: int, stop: asyncio.Event, say: Callable[[str], None]
    ) -> None:
        self.daemon = daemon
        self.tally = tally
        self.seed = seed
        self.stop = stop
        self.say = say
        self.filler = Filler(seed)
        self._peaks: list[tuple[int, int]] = []  # of each of the daemon's lives, with what it planned

    async def connect(self) -> None:
        self.link = await Link.open(self.daemon.socket, self.tally)
        self.watcher = Watcher(self.link)
        self._budget_bytes = (await self.watcher.status())["memory"]["budget_bytes"]
        self.hello = await self.link.call("hello")
        await self.filler.measure(self.link)

    async def disconnect(self) -> None:
        await self.watcher.status()
        self._note_peak()
        await self.link.hang_up()

    def _note_peak(self) -> None:
        # A budget with room to spare would hide what is held without being charged.
        planned = min(self._budget_bytes, self.watcher.planned_bytes)
        self._peaks.append((self.daemon.process.peak_bytes(), planned))

    async def restart(self, kill: bool = False) -> None:
        if kill:
            # With no word to the daemon, which would put off the kill and abort its turns.
            self._note_peak()
            self.link.may_be_lost = True
            self.daemon.kill()
            await self.link.hang_up()
        else:
            await self.disconnect()
            self.daemon.stop()
        self.daemon.start()
        await self.connect()

    async def call(self, method: str, **params: Any) -> Any:
        """A request that has to succeed."""
        call = self.link.call(method, **params)
        result = await self.watcher.wait(call)
        require(result is not None, f"{method} to succeed", call.error)
        return result

    async def clear(self) -> None:
        """Closes the sessions that apps have left, after which the daemon must hold nothing."""
        gone = (Code.NOT_FOUND,)
        # An app's last request may still be opening one.
        while (await self.watcher.working_status())["sessions"]["open"]:
            for session in (await self.call("session.list"))["sessions"]:
                await self.watcher.wait(self.link.call("session.close", gone, session=session["session"]))
        status = await self.watcher.settled_status()
        require(not held(status), "everything to be returned", held(status))

    def judge_daemon(self) -> list[Check]:
        """Once it has been stopped."""
        peak, planned = max(self._peaks, key=lambda pair: pair[0] - pair[1])
        figures = f"{peak / MIB:.1f} of {planned / MIB:.1f} MiB"
        logs = judge_logs(self.daemon.logs, killed_logs=self.daemon.killed_logs)
        return [Check("peak memory within the plan", peak <= planned, figures), logs]
