"""One simulated app: a connection, a session, and what its history should be."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from llmuxd.protocol.errors import Code
from llmuxd.tools.soak.link import Call, Link, Tally, require
from llmuxd.tools.soak.malformed import send_garbage, send_refused_request
from llmuxd.tools.soak.script import Script, check_constraint
from llmuxd.tools.soak.transcript import Transcript

STALL_SECONDS = 2  # how long the soak's daemon bears with a reader that has stopped
_NAMED_SHARE = 0.25
_BURSTS = (1, 2, 4, 8, 16)
_LONG_REPLY = {"max_tokens": 12, "temperature": 0, "stream": True}
_FLOOD_REQUESTS = 24  # lists of every session; enough to fill a socket's buffer and the daemon's


class App:
    def __init__(self, socket: Path, tally: Tally, seed: str, with_tools: bool, stop: asyncio.Event) -> None:
        self._socket = socket
        self._tally = tally
        self._script = Script(seed)
        self._with_tools = with_tools
        self._stop = stop
        self._labels = (f"{seed}/{number}" for number in itertools.count())
        self._turn_seconds = 0.1  # of the latest chat, so that delays suit any machine and model

    async def run(self, floor: asyncio.Semaphore) -> None:
        """Acts in bursts, each once it has a place on the `floor`, and is idle between them."""
        weights: dict[Callable[[], Awaitable[None]], float] = {
            self._chat: 42,
            self._constrain: 8,
            self._choose: 5,
            self._generate: 6,
            self._pipeline: 3,
            self._append: 4,
            self._abort: 6,
            self._barge_in: 3,
            self._time_out: 4,
            self._compare_history: 8,
            self._fork: 2,
            self._reset: 1,
            self._close_mid_turn: 1.5,
            self._disconnect: 1.5,
            self._let_expire: 0.5,
            self._read_slowly: 0.2,
            self._send_refused_request: 3,
            self._send_garbage: 1,
        }
        actions, bounds = list(weights), list(itertools.accumulate(weights.values()))
        self._link = await Link.open(self._socket, self._tally)
        await self._open()
        while not self._stop.is_set():
            async with floor:
                burst = self._script.choices(actions, cum_weights=bounds, k=self._script.choice(_BURSTS))
                for action in itertools.takewhile(lambda _: not self._stop.is_set(), burst):
                    self._tally.actions[action.__name__.strip("_")] += 1
                    await action()
        await self._compare_history()
        await self._call("session.close")
        await self._link.hang_up()

    def _call(self, method: str, allowed: tuple[str, ...] = (), /, **params: Any) -> Call:
        return self._link.call(method, allowed, session=self._session, **params)

    def _new_name(self) -> str | None:
        return next(self._labels) if self._script.random() < _NAMED_SHARE else None

    async def _open(self) -> None:
        self._name, opening = self._new_name(), self._script.opening(self._with_tools)
        self._session = (await self._link.call("session.open", name=self._name, **opening))["session"]
        self._transcript = Transcript(opening["system"])

    async def _compare_history(self) -> None:
        history, expected = (await self._call("session.history"))["messages"], self._transcript.to_wire()
        require(history == expected, "the history that the replies imply", history, expected)
        self._tally.histories_compared += 1

    async def _say(self, **options: Any) -> Any:
        text = self._script.text()
        reply = await self._call("session.chat", text=text, **options)
        self._transcript.apply(text, reply)
        return reply

    async def _some_way_into(self, turn: Call) -> None:
        """Returns as it arrives, while it waits, or once it is writing."""
        moment = self._script.random()
        if moment > 0.5:
            await turn.began.wait()
        elif moment > 0.1:
            await asyncio.sleep(self._turn_seconds * moment * 2)

    async def _chat(self) -> None:
        started = time.monotonic()
        await self._say(**self._script.options())
        self._turn_seconds = time.monotonic() - started

    async def _constrain(self) -> None:
        constraint = self._script.constraint()
        reply = await self._say(stream=True, **constraint)
        if reply and reply["finish"] == "stop":
            check_constraint(constraint, reply["text"])

    async def _choose(self) -> None:
        options = self._script.sample(("on", "online", "off", "open the gate", "open it", "温度"), 3)
        if result := await self._call("session.choose", text=self._script.text(), options=options):
            is_whole = math.isclose(sum(result["probabilities"]), 1, abs_tol=1e-3)
            require(is_whole and result["choice"] == options[result["index"]], "one of the options", result)

    async def _generate(self) -> None:
        text = self._script.text()
        asked = self._script.choice(({"prompt": text}, {"messages": [{"role": "user", "text": text}]}))
        await self._link.call("generate", **asked, **self._script.options())

    async def _pipeline(self) -> None:
        """Up to one more turn than a session lets wait."""
        texts = [self._script.text() for _ in range(self._script.choice((2, 2, 3, 6)))]
        turns = [self._call("session.chat", text=text, **self._script.options()) for text in texts]
        for text, turn in zip(texts, turns, strict=True):
            self._transcript.apply(text, await turn)

    async def _append(self) -> None:
        for role in ("user", "assistant"):
            text = self._script.text()
            result = await self._call("session.append", (Code.CONTEXT_OVERFLOW,), role=role, text=text)
            if result is None:
                return
            self._transcript.drop(result["dropped_turns"])
            self._transcript.add(role, text)

    async def _abort(self) -> None:
        text = self._script.text()
        turn = self._call("session.chat", text=text, **_LONG_REPLY)
        await self._some_way_into(turn)
        by_tag = self._script.random() < 0.5
        result = await (self._link.call("cancel", stream=turn.tag) if by_tag else self._call("session.abort"))
        reply = await turn
        was_aborted = reply is not None and reply["finish"] == "aborted"
        require(result["aborted"] == was_aborted, "an abort to count what it ended", result, reply)
        self._transcript.apply(text, reply)

    async def _barge_in(self) -> None:
        """Aborts as a voice app does, keeping what was spoken."""
        text, spoken = self._script.text(), self._script.randrange(4)
        turn = self._call("session.chat", text=text, tool_choice="none", **_LONG_REPLY)
        await self._some_way_into(turn)
        result = await self._call(
            "session.abort", (Code.CONTEXT_OVERFLOW,), stream=turn.tag, keep_chars=spoken
        )
        reply = await turn
        finished = self._transcript.apply(text, reply)
        if result and result["kept"]:
            if finished:
                del self._transcript.messages[-2:]
            else:
                self._transcript.drop(result["dropped_turns"])
            self._transcript.add("user", text)
            self._transcript.add("assistant", reply["text"][:spoken] if reply else "")
        await self._compare_history()

    async def _time_out(self) -> None:
        await self._say(timeout_ms=1 + self._script.uniform(0, 1500) * self._turn_seconds, **_LONG_REPLY)

    async def _fork(self) -> None:
        """Goes on with the copy, after a turn in the original that the copy must not see."""
        name = self._new_name()
        fork = (await self._call("session.fork", name=name))["session"]
        await self._call("session.chat", text=self._script.text(), **self._script.options())
        await self._call("session.close")
        self._session, self._name = fork, name
        await self._compare_history()

    async def _reset(self) -> None:
        await self._call("session.reset")
        self._transcript.messages.clear()

    async def _close_mid_turn(self) -> None:
        turn = self._call("session.chat", text=self._script.text(), **_LONG_REPLY)
        await self._some_way_into(turn)
        await self._call("session.close")
        await turn
        await self._open()

    def _repeatable_request(self) -> dict[str, Any]:
        return {"text": self._script.text(), "turn_id": next(self._labels), **_LONG_REPLY}

    async def _disconnect(self) -> None:
        request = self._repeatable_request()
        await self._some_way_into(self._call("session.chat", **request))
        await self._reconnect(request)

    async def _reconnect(self, request: dict[str, Any]) -> None:
        """A named session is resumed and its turn sent again, which must not make two of it."""
        await self._link.hang_up()
        self._link = await Link.open(self._socket, self._tally)
        if self._name is None:
            await self._open()
            return
        opened = await self._link.call("session.open", name=self._name)
        require(opened["resumed"] and opened["session"] == self._session, "a named session to resume", opened)
        self._transcript.apply(request["text"], await self._call("session.chat", **request))
        await self._compare_history()

    async def _let_expire(self) -> None:
        """The daemon has to close this one; the count of open sessions shows whether it does."""
        await self._link.call("session.open", system="Be brief.", idle_timeout_ms=self._script.randint(1, 50))

    async def _read_slowly(self) -> None:
        """Stops reading once a reply has begun, now and then for long enough to be dropped."""
        request = self._repeatable_request()
        link, turn = self._link, self._call("session.chat", **request)
        await turn.began.wait()
        link.may_be_lost = True
        link.transport.pause_reading()
        flood = [link.call("session.list", (Code.BUSY,)) for _ in range(_FLOOD_REQUESTS)]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stop.wait(), STALL_SECONDS * self._script.choice((0.1, 0.3, 2.5)))
        link.transport.resume_reading()
        await asyncio.gather(turn, *flood)
        if link.lost.is_set():
            self._tally.actions["dropped_as_stalled"] += 1
            await self._reconnect(request)
        else:
            link.may_be_lost = False
            self._transcript.apply(request["text"], await turn)

    async def _send_refused_request(self) -> None:
        await send_refused_request(self._link, self._session, self._script)

    async def _send_garbage(self) -> None:
        await send_garbage(await Link.open(self._socket, self._tally), self._script)
