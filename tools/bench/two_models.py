"""Two models in a budget that holds one of them at a time."""

import itertools
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from llmuxd.protocol.limits import MIB
from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.contender import Turn
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.results import Row, median, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig

_REPLY_TOKENS = 16
_LOOP_TOKENS = 20_000  # a loop lasts as long as reading this many would


def _loads(daemon: OwnDaemon) -> int:
    return sum(model["loads"] for model in daemon.client.status()["models"])


def _loads_note(loads: int) -> str:
    return "" if loads else "the two fit together in this budget"


def taking_turns(rig: Rig, other: Path) -> Iterator[Row]:
    prose, rounds = rig.prose("taking turns"), 2 * rig.repeat
    names = [rig.model.stem, other.stem]
    swapped: dict[str, list[float]] = {name: [] for name in names}
    warm: dict[str, list[float]] = {name: [] for name in names}
    reread = 0
    with rig.daemon(model_dir=other.parent) as daemon:
        chats = {name: daemon.converse(SYSTEM, model=name) for name in names}
        for chat in chats.values():
            chat.say(prose.passage(rig.size(500, 100)), 2)
        loads = _loads(daemon)
        for name in names * rounds:
            question = prose.question()
            for samples in (swapped, warm):
                samples[name].append(chats[name].say(question, 2).first_text_ms)
                reread += chats[name].reread_tokens
        loads, peak = _loads(daemon) - loads, daemon.peak_bytes()
        load_ms = {model["name"]: model["load_ms"] for model in daemon.client.status()["models"]}
    title = f"two models' sessions of 500 tokens take turns {2 * rounds} times: loads"
    yield Row(title, loads, "", note=_loads_note(loads))
    yield Row("history read again", reread, "tokens", at_most=0)
    yield Row("peak memory", peak / MIB, "MiB", at_most=rig.memory_bytes / MIB)
    for name in names:
        note = f"{median(warm[name]):.0f} ms with no swap; its latest load took {load_ms[name]:.0f} ms"
        yield timing(f"first text after a swap to {name}", swapped[name], note=note)


class Loop(NamedTuple):
    """What an app was given."""

    turns: list[Turn]
    seconds: float

    @property
    def rate(self) -> float:
        return len(self.turns) / self.seconds

    @property
    def waits_ms(self) -> list[float]:
        return [turn.first_text_ms for turn in self.turns]


class App:
    """Asks one question after another, each with no history."""

    def __init__(self, daemon: OwnDaemon, rig: Rig, model: str, priority: Priority = "normal") -> None:
        self.model = model
        self._chat = daemon.converse(SYSTEM, priority, model=model)
        self._prose = rig.prose(f"{model} {priority}")

    def ask(self) -> Turn:
        turn = self._chat.say(self._prose.question(), _REPLY_TOKENS)
        self._chat.session.reset()
        return turn

    def loop(self, seconds: float) -> Loop:
        started, turns = time.monotonic(), [self.ask()]
        while time.monotonic() - started < seconds:
            turns.append(self.ask())
        return Loop(turns, time.monotonic() - started)


def _probe(apps: Sequence[App], seconds: float) -> list[float]:
    """First text of a turn now and then, from each app in turn."""
    deadline, waits = time.monotonic() + seconds, []
    for app in itertools.cycle(apps):
        time.sleep(seconds / 20)
        waits.append(app.ask().first_text_ms)
        if time.monotonic() + seconds / 20 > deadline:
            break
    return waits


def closed_loops(rig: Rig, other: Path) -> Iterator[Row]:
    seconds = 2.0 if rig.quick else rig.seconds_to_read(_LOOP_TOKENS)
    with rig.daemon(model_dir=other.parent) as daemon, ThreadPoolExecutor(2) as pool:
        apps = [App(daemon, rig, model.stem) for model in (rig.model, other)]
        urgent = [App(daemon, rig, app.model, "interactive") for app in apps]
        alone = []
        for app in apps:
            app.ask()  # loads its model
            alone.append(app.loop(seconds / 4))
        loads = _loads(daemon)
        together = list(pool.map(lambda app: app.loop(seconds), apps))
        loads = _loads(daemon) - loads
        # Apart, since the swaps that these force would count against the loops.
        loops = pool.map(lambda app: app.loop(seconds), apps)
        urgent_ms = _probe(urgent, seconds)
        list(loops)
        peak = daemon.peak_bytes()
    turns = sum(len(loop.turns) for loop in together)
    title = f"two apps on two models, each asking again at once for {seconds:.0f} s: loads"
    yield Row(title, loads, "", note=_loads_note(loads) or f"for {turns} turns")
    shares = [loop.rate / lone.rate * 100 for loop, lone in zip(together, alone, strict=True)]
    yield Row("their throughput, as the sum of each one's share of its rate alone", sum(shares), "%")
    for app, loop, lone in zip(apps, together, alone, strict=True):
        yield Row(f"{app.model}: throughput", loop.rate, "turns/s", note=f"{lone.rate:.3g} alone")
        note = f"median {median(loop.waits_ms):.0f} ms"
        yield Row(f"{app.model}: longest wait for first text", max(loop.waits_ms), "ms", note=note)
    yield timing("an interactive turn beside them, on each model in turn: first text", urgent_ms)
    yield Row("peak memory", peak / MIB, "MiB", at_most=rig.memory_bytes / MIB)
