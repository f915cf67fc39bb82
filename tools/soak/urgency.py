"""Times `interactive` turns on the idle daemon, and throughout a standing backlog of background turns."""

import asyncio
import contextlib
import time
from typing import NamedTuple

from llmuxd.protocol.status import Status
from llmuxd.tools.bench.results import median, since_ms
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.crowd import crowd
from llmuxd.tools.soak.greedy import BACKLOG
from llmuxd.tools.soak.trial import Trial
from llmuxd.tools.soak.watcher import finished_turns

_IDLE_PROBES = 10  # before the backlog, and as many after it, in case the machine's load has changed
_MOST_PROBES = 1000
_SYSTEM_WORDS = 200
# The pause between probes, in idle probes' times, which leaves most of the engine to the backlog.
_PAUSE = 8
# A probe should wait for one step at most, but a tiny model takes several while its text is being prepared.
_LATE_STEPS = 12
_VERY_LATE_STEPS = 48
_PROMPT_TOKENS_PER_STEP = 32


class Probe(NamedTuple):
    queue_ms: float
    first_text_ms: float
    status_ms: float  # of a request that waits for no turn, and so shows the machine's own delays
    passed_by: float  # about how many steps the engine took while it was queued


class Backlog(NamedTuple):
    seconds: float
    finished_turns: int
    computed_tokens: int  # between probes


async def try_urgency(trial: Trial, seconds: float) -> list[Check]:
    # Too long to fit beside a background turn, so that one has to make way.
    system = trial.filler.text(_SYSTEM_WORDS, trial.hello["context"] // 8)
    session = (await trial.call("session.open", system=system, priority="interactive"))["session"]
    await _probe(trial, session)  # reads the system prompt
    idle = await _probe_idle(trial, session)
    pause = max(seconds / _MOST_PROBES, _PAUSE * median([probe.first_text_ms for probe in idle]) / 1000)
    loaded: list[Probe] = []
    computed = 0
    over = asyncio.Event()

    async def keep_probing() -> None:
        nonlocal computed
        while not over.is_set():
            loaded.append(await _probe(trial, session))
            before = await _computed_tokens(trial)
            await _wait_at_most(over, pause * trial.filler.uniform(0.5, 1.5))
            computed += await _computed_tokens(trial) - before

    first = await trial.watcher.status()
    async with crowd(trial.daemon.socket, trial.tally, trial.seed, [BACKLOG]) as full:
        trial.say(f"{(await trial.watcher.wait(full))[0]} of background work are kept queued")
        started, probing = time.monotonic(), asyncio.ensure_future(keep_probing())
        stopping = asyncio.ensure_future(trial.stop.wait())
        await asyncio.wait([probing, stopping], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()
        over.set()
    # A probe that is stuck behind the backlog is answered now that it has gone, and tells how long it waited.
    await probing
    seconds, last = time.monotonic() - started, await trial.watcher.idle_status()
    idle += await _probe_idle(trial, session)
    await trial.clear()
    finished = finished_turns(last) - finished_turns(first) - len(loaded)
    backlog = Backlog(seconds, finished, computed)
    trial.say(_table({"idle": idle, f"{seconds:.0f} s of backlog": loaded}))
    return judge_urgency(idle, loaded, backlog)


async def _wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), seconds)


async def _computed_tokens(trial: Trial) -> int:
    scheduler = (await trial.watcher.status())["scheduler"]
    return scheduler["prompt_tokens"] + scheduler["completion_tokens"]


def _weighted_steps(status: Status) -> float:
    """A slow engine reads a prompt in few, long steps, so those count for more."""
    return status["scheduler"]["steps"] + status["scheduler"]["prompt_tokens"] / _PROMPT_TOKENS_PER_STEP


async def _probe_idle(trial: Trial, session: int) -> list[Probe]:
    probes = []
    for _ in range(_IDLE_PROBES):
        await trial.watcher.idle_status()
        probes.append(await _probe(trial, session))
    return probes


async def _probe(trial: Trial, session: int) -> Probe:
    started = time.monotonic()
    before = await trial.watcher.status()
    status_ms = since_ms(started)
    text = trial.filler.text(8, 32)
    reply = await trial.call("session.chat", session=session, text=text, max_tokens=1, stream=True)
    steps = _weighted_steps(await trial.watcher.status()) - _weighted_steps(before)
    timing = reply["timing"]
    passed_by = steps * timing["queue_ms"] / since_ms(started)
    await trial.call("session.reset", session=session)  # so that every probe is the same work
    return Probe(timing["queue_ms"], timing["first_token_ms"], status_ms, passed_by)


def judge_urgency(idle: list[Probe], loaded: list[Probe], backlog: Backlog) -> list[Check]:
    """A probe is late by time and by count together: a busy machine delays the backlog's steps as well."""
    idle_ms = max(probe.queue_ms for probe in idle)
    hiccup_ms = max(probe.status_ms for probe in idle + loaded)

    def count_late(milliseconds: float, steps: float) -> int:
        return sum(probe.queue_ms > milliseconds and probe.passed_by > steps for probe in loaded)

    very_late = count_late(2 * (idle_ms + hiccup_ms), _VERY_LATE_STEPS)
    late = count_late(2 * idle_ms, _LATE_STEPS)
    worst = max(loaded)
    return [
        Check(
            "interactive turns start at once",
            not very_late and 2 * late <= len(loaded),
            f"the worst of {len(loaded)} was queued for {worst.queue_ms:.1f} ms and {worst.passed_by:.0f} "
            f"steps, and when idle for {idle_ms:.1f} ms; {late} late, {very_late} very late",
        ),
        Check(
            "background turns go on",
            # One probe's pause may be shorter than a step.
            backlog.computed_tokens + backlog.finished_turns > 0 or (None if len(loaded) < 10 else False),
            f"{backlog.finished_turns} finished in {backlog.seconds:.0f} s, "
            f"{backlog.computed_tokens} tokens computed between probes",
        ),
    ]


def _table(probes_by_title: dict[str, list[Probe]]) -> str:
    lines = [
        "| daemon | probes | queue ms: median | worst | first text ms: median | worst |",
        "|---" * 6 + "|",
    ]
    for title, probes in probes_by_title.items():
        columns = [probe.queue_ms for probe in probes], [probe.first_text_ms for probe in probes]
        cells = " | ".join(f"{statistic(times):.1f}" for times in columns for statistic in (median, max))
        lines.append(f"| {title} | {len(probes)} | {cells} |")
    return "\n".join(lines)
