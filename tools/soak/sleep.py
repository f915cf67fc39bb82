"""Puts the daemon to sleep and wakes it, over and over, with turns and kills in between."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Sequence
from statistics import median_low

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.gauges import MOST_GROWTH_BYTES, Gauges, Reading, private_level
from llmuxd.tools.soak.link import Link, require
from llmuxd.tools.soak.talker import Talker
from llmuxd.tools.soak.trial import Trial

# A kill would hide a leak, so they come in the first part of the run and at its very end.
_SHARE_WITH_KILLS = 0.2
_SLEEPS_PER_KILL = 5
_SHORT_TOKENS, _LONG_TOKENS = 4, 40
_HOLD_SECONDS = 0.05
_PROGRESS_LINES = 10
# With fewer, the daemon's bounded records of events and latencies are still filling.
_LEAST_READINGS = 60


class Sleeper:
    def __init__(self, trial: Trial, models: Sequence[str]) -> None:
        self._trial = trial
        self._random = random.Random(trial.seed)
        self.talkers = [Talker(trial, model, name) for model in models for name in (None, f"on {model}"[:64])]
        self.counts: Counter[str] = Counter()
        self.rereads: list[int] = []  # for each turn while KV could be saved
        self.readings: list[Reading] = []  # of the present process, each after a plain sleep
        self._plain_seconds = 0.0

    async def sleep_once(self, kill: bool) -> None:
        talker = self._random.choice(self.talkers)
        await talker.make_room()
        act = self._killed if kill else self._random.choice([self._plain, self._held, self._during_a_turn])
        await act(talker)
        # So that the next sleep often finds two models, or several sessions' KV, in memory.
        if self._random.random() < 0.5:
            talker = self._random.choice(self.talkers)
            await talker.make_room()
            await self._chat(talker)

    async def _chat(self, talker: Talker) -> None:
        await self._note(await talker.finish(talker.begin(_SHORT_TOKENS)))

    async def _note(self, reread: int) -> None:
        if (await self._trial.watcher.status())["kv"]["disk"] == "on":
            self.rereads.append(reread)

    async def _require_asleep(self, held: bool) -> None:
        await self._trial.call("hello")
        sleep = (await self._trial.watcher.status())["sleep"]
        require(sleep["asleep"] and sleep["held"] == held, f"it to be asleep, with held={held}", sleep)

    async def _plain(self, talker: Talker) -> None:
        self.counts["plain"] += 1
        started = time.monotonic()
        await self._trial.call("sleep")
        await self._require_asleep(held=False)
        self.readings.append(Gauges(self._trial.daemon.process.pid).read(self._trial.tally.turns))
        if self._random.random() < 0.5:
            await self._trial.call("wake", model=self._random.choice(self.talkers).model)
        await self._chat(talker)
        self._plain_seconds = time.monotonic() - started

    async def _hold(self) -> Link:
        holder = await Link.open(self._trial.daemon.socket, self._trial.tally)
        await self._trial.watcher.wait(holder.call("sleep", hold=True))
        return holder

    async def _release(self, holder: Link) -> None:
        await asyncio.sleep(_HOLD_SECONDS)
        await self._require_asleep(held=True)
        if self._random.random() < 0.5:
            await self._trial.call("wake")
            sleep = (await self._trial.watcher.status())["sleep"]
            require(not sleep["held"], "wake to end a hold", sleep)
        await holder.hang_up()

    async def _held(self, talker: Talker) -> None:
        self.counts["held"] += 1
        holder = await self._hold()
        turn = talker.begin(_SHORT_TOKENS)
        await asyncio.sleep(_HOLD_SECONDS)
        require(not turn.began.is_set(), "a turn to wait for the end of a hold")
        await self._release(holder)
        await self._note(await talker.finish(turn))

    async def _during_a_turn(self, talker: Talker) -> None:
        self.counts["during a turn"] += 1
        turn = talker.begin(_LONG_TOKENS)
        # Otherwise the sleep finds it queued, loading its model or reading its prompt.
        if self._random.random() < 0.7:
            await self._trial.watcher.wait(turn.began.wait())
        holder = await self._hold() if self._random.random() < 0.5 else None
        if not holder:
            await self._trial.call("sleep")
        self.counts["of which stopped it mid-reply"] += turn.began.is_set() and not turn.ended.done()
        if holder:
            await self._release(holder)
        elif self._random.random() < 0.8:  # otherwise it resumes by itself, after some seconds
            await self._trial.call("wake")
        await self._note(await talker.finish(turn))

    async def _killed(self, talker: Talker) -> None:
        """At any point of saving KV, sleeping, loading and answering."""
        self.counts["killed"] += 1
        sleep = self._trial.link.call("sleep")
        if self._random.random() < 0.5:
            await self._trial.watcher.wait(sleep)
        turn = talker.begin(_SHORT_TOKENS)
        await asyncio.sleep(self._random.random() ** 2 * self._plain_seconds)
        if turn.ended.done():
            await talker.finish(turn)
        await self._trial.restart(kill=True)
        for each in self.talkers:
            await each.reopen()


async def try_sleep(trial: Trial, models: Sequence[str], sleeps: int) -> list[Check]:
    sleeper, lines = Sleeper(trial, models), 0
    for talker in sleeper.talkers:
        await talker.open()
    for number in range(1, sleeps):
        if trial.stop.is_set():
            break
        kill = number <= sleeps * _SHARE_WITH_KILLS and number % _SLEEPS_PER_KILL == 0
        await sleeper.sleep_once(kill)
        if kill:
            sleeper.readings.clear()
        if sleeper.readings and lines < (lines := number * _PROGRESS_LINES // sleeps):
            trial.say(f"{number:7} sleeps; asleep: {sleeper.readings[-1]}")
    await sleeper.sleep_once(kill=True)
    await trial.clear()
    kinds = ", ".join(f"{count} {kind}" for kind, count in sorted(sleeper.counts.items()))
    trial.say(f"sleeps, with turns on {' and '.join(models)}: {kinds}")
    compared = trial.tally.histories_compared
    return [
        # A difference ends the run on the spot.
        Check("nothing acknowledged is lost", compared > 0, f"{compared} histories compared"),
        judge_rereads(sleeper.rereads),
        *judge_readings(sleeper.readings),
    ]


def judge_rereads(rereads: Sequence[int]) -> Check:
    figures = f"{sum(map(bool, rereads))} of {len(rereads)} turns read {sum(rereads)} tokens again"
    return Check("no history read again", not any(rereads) if rereads else None, figures)


def judge_readings(readings: list[Reading]) -> list[Check]:
    """They are of one process, asleep. Its first third is the warm-up."""
    warm_up, rest = readings[: len(readings) // 3], readings[len(readings) // 3 :]
    if not warm_up:
        return [Check("no growth", None, "too few sleeps")]
    warm, last = private_level(warm_up), private_level(readings)
    checks = [
        Check(
            "growth under 1 MiB",
            last - warm < MOST_GROWTH_BYTES if len(readings) >= _LEAST_READINGS else None,
            f"{(last - warm) // KIB:+} KiB from {warm / MIB:.1f} MiB asleep, over {len(readings)} readings",
        )
    ]
    for name in ("descriptors", "threads"):
        # A median, since one that is just being closed or joined may still be counted.
        before = max(getattr(reading, name) for reading in warm_up)
        after = median_low(getattr(reading, name) for reading in rest[-len(warm_up) :])
        checks.append(Check(f"{name} flat", after <= before, f"{before} warm, {after} at the end"))
    return checks
