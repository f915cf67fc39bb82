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
        self.hello = await self.link.call("hello")
        await self.filler.measure(self.link)

    async def disconnect(self) -> None:
        memory = (await self.watcher.status())["memory"]
        # A budget with room to spare would hide what is held without being charged.
        planned = min(memory["budget_bytes"], sum(memory["plan"].values()))
        self._peaks.append((self.daemon.process.peak_bytes(), planned))
        await self.link.hang_up()

    async def restart(self) -> None:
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
        return [Check("peak memory within the plan", peak <= planned, figures), judge_logs(self.daemon.logs)]
