import json

from support.ctl import at_terminal, ctl
from support.daemon import wait_until

PROMPT = b"\n> "


def user_texts(daemon, name):
    with daemon.client() as client:
        session = client.open(name=name)
        history = session.history()
        session.close()
    return [said["text"] for said in history if said["role"] == "user"]


def test_ctrl_c_stops_the_reply_and_not_the_program(daemon):
    words = ("chat", "--session", "ctrl-c", "--max-tokens", 4)
    with at_terminal(daemon.socket, *words) as (chat, terminal), daemon.client() as client:
        terminal.expect(PROMPT)
        terminal.send(b"Study this. " * 300 + b"\r")
        wait_until(lambda: client.status()["sessions"]["active"])
        terminal.send(b"\x03")
        terminal.expect(b"stopped")
        terminal.expect(PROMPT)
        # Ctrl-A goes to the start of the line.
        terminal.send(b"ello\x01h\r")
        terminal.expect(b"tokens, first in")
        terminal.expect(PROMPT)
        terminal.send(b"\x04")
        assert chat.wait(60) == 0
    assert user_texts(daemon, "ctrl-c") == ["hello"]


def test_a_refused_turn_is_explained_and_a_lost_daemon_ends_it(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), context=128)
    with at_terminal(daemon.socket, "chat") as (chat, terminal):
        terminal.expect(PROMPT)
        terminal.send(b"too long " * 200 + b"\r")
        terminal.expect(b"context_overflow")
        terminal.expect(PROMPT)
        daemon.kill()
        terminal.send(b"hello\r")
        terminal.expect(b"disconnected")
        assert chat.wait(60) == 3


def test_a_script_gets_one_reply_a_line(daemon):
    script = "\ufeff/help\r\nfirst\r\n\r\n/RESET\r\n/etc is full\r\nthird\r\n/quit\r\nnever\r\n"
    chat = ctl(daemon.socket, "chat", "--json", "--session", "script", "--max-tokens", 2, stdin=script)
    replies = [json.loads(line) for line in chat.stdout.splitlines()]
    assert (chat.returncode, len(replies)) == (0, 3)
    assert replies[2]["usage"]["cached_tokens"] >= replies[1]["usage"]["prompt_tokens"]
    assert user_texts(daemon, "script") == ["/etc is full", "third"]


def test_history_sends_no_escape_sequence(daemon):
    with daemon.client() as client:
        session = client.open(name="escapes")
        session.append("user", "\x1b]0;title\x07")
        with at_terminal(daemon.socket, "chat", "--session", "escapes") as (_, terminal):
            terminal.expect(PROMPT)
            terminal.send(b"/history\r")
            terminal.expect(rb"user: \u001b]0;title\u0007")
            assert b"\x07" not in terminal.seen
        session.close()
