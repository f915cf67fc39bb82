import asyncio
import tempfile
from pathlib import Path

import pytest

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.soak.command import main
from llmuxd.tools.soak.daemon import Daemon
from llmuxd.tools.soak.gauges import Reading
from llmuxd.tools.soak.link import Fault
from llmuxd.tools.soak.parts import Soak
from llmuxd.tools.soak.run import Length
from llmuxd.tools.soak.sleep import judge_readings, judge_rereads


def test_sleeps_and_kills_over_two_models_lose_nothing(capsys):
    status = main(["--tiny", "--only", "sleep", "--sleeps", "30", "--threads", "1"])
    said = capsys.readouterr().out
    assert status == 0, said
    for line in ("on tiny and other", " 2 killed", "ok     no history read again", "ok     descriptors flat"):
        assert line in said


def test_a_history_that_a_kill_loses_is_noticed(tiny_model, monkeypatch):
    kill = Daemon.kill

    def kill_and_forget(daemon):
        kill(daemon)
        (daemon.state / "sessions.db").unlink()

    monkeypatch.setattr(Daemon, "kill", kill_and_forget)
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        soak = Soak(Path(directory), tiny_model(), {"threads": 1}, print, sleeps=2)
        with pytest.raises(Fault, match="a named session to resume"):
            asyncio.run(soak.run(["sleep"], Length(), 1))


@pytest.mark.parametrize(
    ("leak", "failures"),
    [
        ({}, []),
        ({"private_bytes": 16 * KIB}, ["growth under 1 MiB"]),
        ({"descriptors": 0.05}, ["descriptors flat"]),
        ({"threads": 0.05}, ["threads flat"]),
    ],
)
def test_a_little_for_each_sleep_is_growth_and_warming_up_is_not(leak, failures):
    def reading(number):
        warm = Reading(number, 30 * MIB + min(number, 20) * 100 * KIB, 0, 12, 3 + min(number, 2))
        return warm._replace(**{name: getattr(warm, name) + int(number * leak[name]) for name in leak})

    checks = judge_readings([reading(number) for number in range(130)])
    assert [check.name for check in checks if not check.passed] == failures


def test_one_token_read_again_fails_and_no_turn_is_no_verdict():
    assert [judge_rereads(rereads).passed for rereads in ([0, 0], [0, 1], [])] == [True, False, None]
