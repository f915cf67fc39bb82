"""The real daemon's console, on a pseudo-terminal."""

import random
import re

import pytest

from llmuxd import LlmuxdError
from llmuxd.daemon.observe.console.commands import COMMANDS
from llmuxd.daemon.observe.console.line_editor import PROMPT
from support.console_invariants import check_plain
from support.ctl import ctl
from support.daemon import wait_until
from support.terminal import Terminal

REPORTS = [name for name, command in COMMANDS.items() if not command.controls]


class Cable(Terminal):
    def plug_into(self, link):
        link.unlink(missing_ok=True)
        link.symlink_to(self.device)

    def run(self, line, ending=b"\r"):
        self.send(line.encode() + ending)
        self.expect(line.encode() + b"\r\n")
        answer = self.expect(PROMPT).removesuffix(PROMPT)
        check_plain(answer)
        return answer.decode().replace("\r\n", "\n")


@pytest.fixture
def cable(tmp_path):
    with Cable() as cable:
        cable.plug_into(tmp_path / "port")
        yield cable


@pytest.fixture
def start(start_daemon, tiny_model, cable, tmp_path):
    def start(**options):
        daemon = start_daemon(tiny_model(), serial=tmp_path / "port", **options)
        cable.expect(PROMPT)
        return daemon

    return start


def test_every_report_is_plain_and_free_of_conversation_text(start, cable):
    with start().client() as client:
        session = client.open("SECRET system", name="温\x1b[2J\r\n\x9b" + "n" * 40)
        session.chat("SECRET question", grammar='root ::= "SECRET answer"')
        for refused in ({"json_schema": {"$ref": "#/SECRET"}}, {"grammar": "root ::= SECRET"}, {"SECRET": 1}):
            with pytest.raises(LlmuxdError):
                session.chat("SECRET", **refused)
        answers = {name: cable.run(name) for name in ["help", *REPORTS]}
    assert b"SECRET" not in cable.seen
    assert b"\x1b" not in cable.seen
    assert not [name for name, answer in answers.items() if "internal error" in answer]
    assert all(name in answers["help"] for name in [*COMMANDS, "watch"])
    assert r"\u6e29\u001b[2J\r\n\u009b" in answers["sessions"]
    assert str(session.id) in answers["sessions"]


def test_any_case_and_line_ending_gives_what_llmuxctl_prints(start, cable):
    expected = ctl(start().socket, "latency").stdout
    assert "first token" in expected
    for line, ending in (("latency", b"\r"), ("LATENCY", b"\n"), (" Latency  ", b"\r\n")):
        assert cable.run(line, ending) == expected


def test_control_is_off_unless_configured(start, cable):
    with start().client() as client:
        session = client.open()
        assert "serial_control" in cable.run(f"close {session.id}")
        assert "serial_control" in cable.run(f"abort {session.id}")
        assert "serial_control" in cable.run("sleep")
        assert "serial_control" in cable.run("wake")
        assert session.info()["state"] == "idle"
        assert not client.status()["sleep"]["asleep"]


def test_sleep_and_wake_where_allowed_and_no_report_wakes_it(start, cable):
    with start(serial_control="yes").client() as client:
        client.open().chat("hello", max_tokens=4)
        assert cable.run("sleep").startswith("asleep; ")
        assert not [name for name in REPORTS if "internal error" in cable.run(name)]
        assert client.status()["sleep"]["asleep"]
        assert cable.run("wake") == "awake\n"
        assert not client.status()["sleep"]["asleep"]


def test_abort_and_close_where_allowed(start, cable):
    with start(serial_control="yes").client() as client:
        session = client.open()
        assert cable.run(f"abort {session.id}") == "turns aborted: 0\n"
        assert cable.run("close") == "usage: close ID\n"
        assert "a number" in cable.run("close " + "9" * 30)
        cable.send(b"close %d%s1\r" % (session.id, b" " * 80))
        cable.expect(b"too long")
        assert cable.run(f"CLOSE {session.id}") == "closed\n"
        assert client.sessions() == []
        assert cable.run(f"close {session.id}").startswith("not_found")


def test_watch_repeats_until_a_key_is_pressed(start, cable):
    with start(serial_control="yes").client() as client:
        cable.send(b"watch sessions\r\n")
        cable.expect(b"no sessions")
        session = client.open()
        cable.expect(b"%d" % session.id)
        cable.send(b"q")
        cable.expect(PROMPT)
        assert "watch takes one of" in cable.run(f"watch close {session.id}")


def test_noise_on_a_stalled_line_disturbs_nothing(start, cable):
    with start().client() as client:
        # Nobody reads the answers, of which there are more than the line and the daemon will hold.
        cable.send(random.Random(1).randbytes(8192) + b"\r" + b"help\r" * 300)
        for _ in range(20):
            assert client.open().chat("hello", max_tokens=16, temperature=0).finish == "length"
        cable.send(b"sessions\r")
        wait_until(lambda: client.status()["sessions"]["open"] == 20)
        cable.expect(b"PRIORITY")
        assert re.fullmatch(rb"[ -~\r\n\x08]*", cable.seen)
        assert "20 open" in cable.run("status")


def test_it_comes_back_after_being_unplugged_in_the_middle_of_a_watch(start, cable, tmp_path):
    daemon = start()
    cable.send(b"watch\r")
    cable.expect(b"health")
    (tmp_path / "port").unlink()
    cable.close()
    wait_until(lambda: "unavailable" in daemon.log())
    with daemon.client() as client, Cable() as second:
        assert client.open().chat("hello", max_tokens=4, temperature=0).finish == "length"
        second.plug_into(tmp_path / "port")
        second.expect(PROMPT)
        assert "1 length" in second.run("status")
        assert daemon.stop() == 0
    assert "Traceback" not in daemon.log()
