import asyncio
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from llmuxd.tools.soak.fairness import SERVED, Row, judge_fairness, try_fairness
from llmuxd.tools.soak.greedy import KINDS
from llmuxd.tools.soak.parts import Soak
from llmuxd.tools.soak.reuse import Return, Work, judge_returns, judge_works
from llmuxd.tools.soak.run import Length
from llmuxd.tools.soak.slowdown import Slowdown
from llmuxd.tools.soak.urgency import Backlog, Probe, judge_urgency

SMALL = {"threads": 1, "context": 512, "kv_tokens": 512, "queued_turns": 48, "sessions": 32}


@pytest.fixture
def make_soak(tiny_model):
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        yield lambda said, slowdown=1, **options: Soak(
            Path(directory), tiny_model(), SMALL | options, said.append, slowdown=slowdown
        )


def failures(checks):
    return [check.name for check in checks if check.passed is False]


@pytest.mark.parametrize(
    ("part", "slowdown", "check", "line"),
    [
        ("reuse", 2, "each token computed once", "usage tells"),
        (
            "fairness",
            1,
            "a quiet app is served",
            "| all together | 11 processes | served | served | served |",
        ),
        ("urgency", 2, "interactive turns start at once", "| idle | 20 |"),
    ],
)
def test_the_daemon_passes_each_trial(make_soak, part, slowdown, check, line):
    said = []
    checks = asyncio.run(make_soak(said, slowdown).run([part], Length(), backlog_seconds=1))
    assert failures(checks) == [], "\n".join(said)
    assert (checks[0].name, checks[0].passed) == (check, True)
    assert line in "\n".join(said)
    assert not [
        child for child in psutil.Process().children(True) if "llmuxd.tools.soak.crowd" in child.cmdline()
    ]


def test_a_quiet_app_that_is_locked_out_fails_the_soak(make_soak, monkeypatch):
    monkeypatch.setattr(
        "llmuxd.tools.soak.fairness.KINDS", {"sessions with tools": KINDS["sessions with tools"]}
    )
    said = []
    # One place cannot be shared.
    checks = asyncio.run(make_soak(said, sessions=1).trial("fairness", try_fairness))
    assert failures(checks) == ["a quiet app is served"]
    assert said[1].count("`busy` at session.open") == 3


def test_one_refusal_is_unfair_and_no_visit_is_no_verdict():
    served = Row("connections", "", {"interactive": SERVED, "normal": SERVED})
    refused = Row("queued turns", "", {"interactive": SERVED, "normal": "passed over"})
    assert [judge_fairness(rows).passed for rows in ([served], [served, refused], [])] == [True, False, None]
    assert judge_fairness([served, refused]).figures == "not beside queued turns"


@pytest.mark.parametrize("speed", [1, 20])
@pytest.mark.parametrize(
    ("count", "queue_ms", "passed_by", "passes"),
    [
        (20, 8, 1, True),  # each waits for a step to be interrupted
        (1, 5000, 2, True),  # the whole machine stalls
        (1, 30, 40, True),  # a text worker is held up, and a tiny model's steps are quick
        (1, 120_000, 4000, False),  # one waits for the backlog
        (20, 3000, 40, False),  # each waits for the running turn
    ],
)
def test_a_probe_is_late_only_if_others_were_served_meanwhile(speed, count, queue_ms, passed_by, passes):
    usual = Probe(speed, 30 * speed, speed, 0)
    loaded = [usual] * (20 - count) + [usual._replace(queue_ms=queue_ms * speed, passed_by=passed_by)] * count
    assert judge_urgency([usual] * 20, loaded, Backlog(600, 100, 10_000))[0].passed is passes


def test_a_backlog_that_stands_still_fails():
    probes = [Probe(1, 30, 1, 0)] * 20
    assert failures(judge_urgency(probes, probes, Backlog(600, 0, 0))) == ["background turns go on"]


def test_waste_and_hidden_waste_are_told_apart():
    once, honest = "each token computed once", "usage tells what was computed"
    assert failures(judge_works([Work("choice", 400, 428, 428)])) == []
    assert failures(judge_works([Work("choice", 1652, 644, 2000)])) == [once]
    assert failures(judge_works([Work("choice", 1427, 428, 428)])) == [once, honest]


def test_reading_again_is_judged_by_what_the_disk_would_have_cost():
    restored = [Return(0, 600, 900)] * 6
    assert judge_returns(restored + [Return(530, 11_000, 200)] * 6, could_save=True).passed is False
    assert judge_returns(restored + [Return(530, 11_000, 200)] * 6, could_save=False).passed is None
    assert judge_returns(restored + [Return(530, 11_000, 9000)] * 6, could_save=True).passed is True
    assert judge_returns(restored + [Return(530, 700, 200)] * 6, could_save=True).passed is True


def test_a_slowed_process_is_mostly_stopped_and_is_left_running():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        process, slowdown, states = psutil.Process(child.pid), Slowdown(child.pid, 20), []
        for _ in range(100):
            time.sleep(0.003)
            states.append(process.status())
        slowdown.end()
        child.communicate(b"\n", timeout=60)
    assert states.count(psutil.STATUS_STOPPED) > 50
    assert child.returncode == 0
