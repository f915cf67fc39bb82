"""Finds tokens that are computed twice, from the daemon's own count of what its engine has read."""

import itertools
from typing import Any, NamedTuple

from llmuxd.protocol.status import Status
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.filler import WORDS
from llmuxd.tools.soak.trial import Trial

_OPTIONS = [f"{first} {second}" for first in WORDS[:16] for second in WORDS[16:18]]
_LABELS = ["open the gate", "open the door", "stop"]  # they part in two places
_EXAMPLES = 30
_WINDOW_PER_EXAMPLE = 48  # so that none leaves it, even at a token a character
_CHOICES = 4
_SESSIONS = 4
_ROUNDS = 4


class Work(NamedTuple):
    """In prompt tokens."""

    title: str
    computed: int
    needed: int  # at most, if nothing is computed twice
    admitted: int  # at most, going by `usage` and by what may have been read ahead


class Return(NamedTuple):
    """A turn in a session whose KV had to make way for others'."""

    reread_tokens: int
    prefill_ms: float
    disk_ms: float  # queued, and then restored


async def try_reuse(trial: Trial) -> list[Check]:
    status = await trial.watcher.status()
    if status["kv"]["disk"] == "off":
        return [Check("each token computed once", None, "without a disk tier, histories are read again")]
    works = [await _choose_among_many(trial), *await _choose_after_examples(trial)]
    returns, swapping = await _alternate(trial, status)
    last = await trial.watcher.status()
    await trial.clear()
    return [*judge_works([*works, swapping]), judge_returns(returns, _could_save(last))]


def _could_save(status: Status) -> bool:
    # The last quarter of the allowance is kept for others, and four sessions take under two pools.
    pool_bytes, kv = status["memory"]["plan"]["KV pool"], status["kv"]
    return kv["disk"] == "on" and kv["write_allowance_bytes"] > max(2 * pool_bytes, kv["bytes_written"])


async def _read_tokens(trial: Trial) -> int:
    return (await trial.watcher.idle_status())["scheduler"]["prompt_tokens"]


async def _option_tokens(trial: Trial, options: list[str]) -> int:
    return sum([len((await trial.call("tokenize", text=option))["tokens"]) + 1 for option in options])


def _uncached(reply: Any) -> int:
    return int(reply["usage"]["prompt_tokens"] - reply["usage"]["cached_tokens"])


async def _choose_among_many(trial: Trial) -> Work:
    session = (await trial.call("session.open"))["session"]
    question = trial.filler.text(300, trial.hello["context"] // 3)
    options, before = await _option_tokens(trial, _OPTIONS), await _read_tokens(trial)
    reply = await trial.call("session.choose", session=session, text=question, options=_OPTIONS)
    computed = await _read_tokens(trial) - before
    needed = reply["usage"]["prompt_tokens"] + options
    return Work(f"a choice among {len(_OPTIONS)}", computed, needed, _uncached(reply) + options)


async def _choose_after_examples(trial: Trial) -> list[Work]:
    session, window = (await trial.call("session.open", name="examples"))["session"], trial.hello["context"]
    options, before = await _option_tokens(trial, _LABELS), await _read_tokens(trial)
    block, appends = (await trial.watcher.status())["kv"]["block_tokens"], []
    # Sent at once, with the first choice behind them, so that no idle time reads them ahead.
    for number in range(min(_EXAMPLES, window // _WINDOW_PER_EXAMPLE)):
        role = "assistant" if number % 2 else "user"
        text = _LABELS[0] if number % 2 else trial.filler.text(12, window // 80)
        appends.append(trial.link.call("session.append", session=session, role=role, text=text))

    async def choose_repeatedly(title: str, before: int) -> Work:
        replies = [
            await trial.call(
                "session.choose", session=session, text=trial.filler.text(6, window // 80), options=_LABELS
            )
            for _ in range(_CHOICES)
        ]
        # The history may be read once, by a turn or ahead of it.
        history = (await appends[-1])["tokens"]
        needed = admitted = history + block + _CHOICES * options
        needed += sum(reply["usage"]["prompt_tokens"] - history + block for reply in replies)
        admitted += sum(map(_uncached, replies))
        return Work(title, await _read_tokens(trial) - before, needed, admitted)

    appended = await choose_repeatedly(f"choices after {len(appends)} appends", before)
    await trial.restart()
    await trial.call("session.open", name="examples")
    return [appended, await choose_repeatedly("choices after a restart", 0)]


async def _alternate(trial: Trial, status: Status) -> tuple[list[Return], Work]:
    """Sessions that take turns, although the pool holds only two of them."""
    block = status["kv"]["block_tokens"]
    size = min(status["kv"]["total_blocks"] * block * 7 // 16, trial.hello["context"] * 2 // 3)
    opened = [await trial.call("session.open", priority="interactive") for _ in range(_SESSIONS)]
    known = {result["session"]: 0 for result in opened}
    returns, admitted, before = [], 0, await _read_tokens(trial)
    for session in itertools.takewhile(lambda _: not trial.stop.is_set(), [*known] * _ROUNDS):
        text = trial.filler.text(2, 8) if known[session] else trial.filler.text(size, size)
        reply = await trial.call("session.chat", session=session, text=text, max_tokens=2, temperature=0)
        usage, timing = reply["usage"], reply["timing"]
        if known[session] and not reply["dropped_turns"]:
            # A block that was not full need not have been kept.
            reread = max(0, known[session] // block * block - usage["cached_tokens"])
            returns.append(Return(reread, timing["prefill_ms"], timing["queue_ms"] + timing["restore_ms"]))
        known[session] = usage["prompt_tokens"]
        admitted += _uncached(reply) + block
    computed = await _read_tokens(trial) - before
    # Whether they needed all that they admit to is a matter of cost, and is judged by `judge_returns`.
    return returns, Work("alternating sessions", computed, computed, admitted)


def judge_works(works: list[Work]) -> list[Check]:
    def check(name: str, bounds: list[int]) -> Check:
        over = [
            f"{work.title} took {work.computed} tokens for {bound}"
            for work, bound in zip(works, bounds, strict=True)
            if work.computed > bound
        ]
        return Check(name, not over, "; ".join(over) or f"{sum(work.computed for work in works)} computed")

    return [
        check("each token computed once", [work.needed for work in works]),
        check("usage tells what was computed", [work.admitted for work in works]),
    ]


def judge_returns(returns: list[Return], could_save: bool) -> Check:
    """Reading a history again is right where it is quicker than the disk, as it is with a tiny model."""
    disk_ms = max((turn.disk_ms for turn in returns), default=0)
    rereads = [turn for turn in returns if turn.reread_tokens]
    # What a turn takes that reads only its own text.
    usual_ms = max((turn.prefill_ms for turn in returns if not turn.reread_tokens), default=0)
    wasteful = [turn for turn in rereads if turn.prefill_ms > 2 * (disk_ms + usual_ms)]
    figures = (
        f"{len(rereads)} of {len(returns)} turns read {sum(turn.reread_tokens for turn in rereads)} tokens "
        f"again, in at most {max((turn.prefill_ms for turn in rereads), default=0):.0f} ms; "
        f"the longest wait for the disk was {disk_ms:.0f} ms"
    )
    # One slow turn may be the machine's doing.
    return Check(
        "KV kept where that is quicker", len(wasteful) < 2 if could_save and returns else None, figures
    )
