"""A quiet app comes and goes beside each kind of greedy app, and beside all of them together."""

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from llmuxd.protocol.errors import Code
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.crowd import crowd
from llmuxd.tools.soak.greedy import KINDS
from llmuxd.tools.soak.link import Call, Link
from llmuxd.tools.soak.trial import Trial
from llmuxd.tools.soak.watcher import POLL_SECONDS, finished_turns

SERVED = "served"
# A place that a greedy app has just given up may let one visit through by luck.
_VISITS = 3
_VISITORS = {
    "interactive": {"priority": "interactive"},
    "normal": {},
    "named": {"name": "quiet"},
}
# They end a reply at once, though it is charged for the usual `max_tokens`.
_STOPS = list(" .,etaon")
_BUSY = (Code.BUSY,)
# Each process that competes may rightly get a turn or two in first.
_TURNS_AHEAD = 8


class Row(NamedTuple):
    beside: str
    holdings: str
    answers: dict[str, str]  # by visitor: SERVED, or the refusal

    def __str__(self) -> str:
        return _table_line([self.beside, self.holdings, *(self.answers.get(name, "-") for name in _VISITORS)])


def _table_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


async def try_fairness(trial: Trial) -> list[Check]:
    headings = ["beside", "which got", *_VISITORS]
    trial.say(f"{_table_line(headings)}\n{'|---' * len(headings)}|")
    rows: list[Row] = []

    async def add_row(beside: str, holdings: str, is_urgent: bool = False) -> None:
        rows.append(Row(beside, holdings, await _visit_repeatedly(trial, is_urgent)))
        trial.say(str(rows[-1]))

    crowds = {name: [name] for name in KINDS}
    crowds["all together"] = [name for name, kind in KINDS.items() if not kind.is_urgent]
    for title, names in crowds.items():
        if trial.stop.is_set():
            break
        async with crowd(trial.daemon.socket, trial.tally, trial.seed, names) as full:
            holdings = await trial.watcher.wait(full)
            summary = " + ".join(holdings) if len(names) == 1 else f"{len(holdings)} processes"
            await add_row(title, summary, any(KINDS[name].is_urgent for name in names))
        if all(KINDS[name].leaves for name in names):
            await trial.restart()
            await add_row(f"{title}, after a restart", summary)
        await trial.clear()
    return [judge_fairness(rows)]


def judge_fairness(rows: list[Row]) -> Check:
    refused = [row.beside for row in rows if set(row.answers.values()) != {SERVED}]
    figures = f"not beside {'; '.join(refused)}" if refused else f"beside {len(rows)} crowds"
    return Check("a quiet app is served", not refused if rows else None, figures)


async def _visit_repeatedly(trial: Trial, only_interactive: bool) -> dict[str, str]:
    answers = dict.fromkeys(["interactive"] if only_interactive else _VISITORS, SERVED)
    for name in [*answers] * _VISITS:
        if answers[name] == SERVED:
            answers[name] = await trial.watcher.wait(_visit(trial, _VISITORS[name]))
    return answers


async def _visit(trial: Trial, options: Any) -> str:
    """Connects, opens a session, has one turn and leaves."""
    link = await Link.open(trial.daemon.socket, trial.tally)
    link.may_be_lost = True
    try:
        call = link.call("session.open", _BUSY, system="Be brief.", **options)
        if opened := await call:
            text, session = trial.filler.text(20, trial.hello["context"] // 8), opened["session"]
            call = link.call("session.chat", session=session, text=text, stop=_STOPS, temperature=0)
            is_passed_over = await _is_passed_over(trial, session, call)
            await link.call("session.close", _BUSY, session=session)
            if is_passed_over:
                return "passed over"
    finally:
        await link.hang_up()
    await trial.watcher.status()  # by which time the daemon has seen it leave
    if call.error == Code.DISCONNECTED:
        return f"`{', '.join(link.fatal_errors) or Code.DISCONNECTED.value}` at connect"
    return f"`{call.error}` at {call.method}" if call.error else SERVED


async def _is_passed_over(trial: Trial, session: int, turn: Call) -> bool:
    """Whether it is still queued when the running turns have been replaced twice over. Else waits for it."""
    first = None
    while not (await asyncio.wait([turn.ended], timeout=POLL_SECONDS))[0]:
        status = await trial.watcher.status()
        first = first or status
        if finished_turns(status) - finished_turns(first) > 2 * first["scheduler"]["running"] + _TURNS_AHEAD:
            info = await trial.link.call("session.info", (Code.BUSY, Code.NOT_FOUND), session=session)
            if info and info["state"] == "queued":
                return True
    return False
