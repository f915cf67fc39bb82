"""Judges a finished run, and describes it."""

from collections import Counter

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.soak.check import Check, judge_logs
from llmuxd.tools.soak.gauges import MOST_GROWTH_BYTES, private_level
from llmuxd.tools.soak.run import APPS, Outcome
from llmuxd.tools.soak.watcher import held

# With fewer, histories and the daemon's bounded caches are still filling, and that looks like a leak.
_LEAST_WARM_UP_TURNS = 25 * APPS


def judge(outcome: Outcome, log: str, block_files: list[str]) -> list[Check]:
    """`log` and `block_files` are what the daemon left when it was stopped."""
    tally, status, before, after = outcome.tally, outcome.status, outcome.before, outcome.after
    kv, budget = status["kv"], status["memory"]["budget_bytes"]
    # A named session's files end in its id. Others are rightly there for as long as the index lists them.
    leftovers = sum(name.rpartition(".")[2].isdecimal() for name in block_files)
    leftovers += abs(len(block_files) - kv["disk_blocks"])
    warm_threads = max(reading.threads for reading in (before, *outcome.gauges.warm_up))
    most_threads = max(reading.threads for reading in (after, *outcome.gauges.readings))
    return [
        judge_logs([log], kv["disk_errors"]),
        Check(
            "every request answered once",
            tally.requests == tally.answers + tally.abandoned,
            f"{tally.requests} sent, {tally.answers} answered, {tally.abandoned} left by disconnecting",
        ),
        # A difference in either of these ends the run on the spot.
        Check(
            "streams equal their replies", tally.streams_compared > 0, f"{tally.streams_compared} compared"
        ),
        Check("histories as expected", tally.histories_compared > 0, f"{tally.histories_compared} compared"),
        Check(
            "everything returned",
            not held(status) and not leftovers,
            f"{kv['free_blocks']} free and {kv['cached_blocks']} cached blocks of {kv['total_blocks']}, "
            f"{leftovers} stray files, still held: {_listed(Counter(held(status)))}",
        ),
        Check(
            "descriptors flat",
            after.descriptors <= before.descriptors,
            f"{before.descriptors} before, {after.descriptors} after",
        ),
        Check("threads flat", most_threads <= warm_threads, f"{warm_threads} warm, at most {most_threads}"),
        Check(
            "peak memory within the budget",
            after.peak_bytes <= budget,
            f"{after.peak_bytes / MIB:.1f} of {budget / MIB:.1f} MiB",
        ),
        _judge_growth(outcome),
    ]


def _judge_growth(outcome: Outcome) -> Check:
    warm_up = outcome.gauges.warm_up
    warm, last = private_level(warm_up), private_level(outcome.gauges.readings)
    figures = f"{(last - warm) // KIB:+} KiB from {warm / MIB:.1f} MiB at turn {warm_up[-1].turns}"
    if warm_up[-1].turns < _LEAST_WARM_UP_TURNS:
        return Check("growth under 1 MiB", None, f"{figures}; too short a warm-up to judge")
    return Check("growth under 1 MiB", last - warm < MOST_GROWTH_BYTES, figures)


def describe(outcome: Outcome) -> list[str]:
    tally, kv, scheduler = outcome.tally, outcome.status["kv"], outcome.status["scheduler"]
    return [
        f"{tally.turns} turns in {outcome.seconds:.0f} s from {APPS} apps on {outcome.status['model']}",
        f"outcomes: {_listed(tally.outcomes)}",
        f"actions: {_listed(tally.actions)}",
        f"pressure: {kv['evicted_blocks']} blocks evicted, {scheduler['suspensions']} suspensions, "
        f"{scheduler['interruptions']} interruptions, {kv['bytes_written'] / MIB:.0f} MiB of KV written, "
        f"{kv['memory_hit_rate']:.0%} of prompt tokens found in memory and {kv['disk_hit_rate']:.0%} on disk",
    ]


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common()) or "nothing"
