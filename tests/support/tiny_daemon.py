"""A daemon on a tiny random-weight model, for tests of behaviour that does not depend on meaning."""

import tempfile
from pathlib import Path

import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import Daemon, serving, wait_until
from support.wire import Wire

CONTEXT = 32_768
# The model never ends a greedy reply, so this turn is still running whenever a test gets round to it.
UNENDING = {"max_tokens": CONTEXT, "temperature": 0}


@pytest.fixture(scope="module")
def tiny():
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as root:
        model = Path(root, "tiny.gguf")
        write_tiny_model(model, "llama", context=CONTEXT)
        daemon = Daemon(Path(root, "0"), model, context=CONTEXT)
        with serving(daemon):
            yield daemon


@pytest.fixture
def wire(tiny):
    """A connection to `tiny`, which must hold nothing once the test's clients have gone."""
    with Wire(tiny.socket) as connection:
        yield connection
    with Wire(tiny.socket) as operator:
        for session in operator.call("session.list")["sessions"]:
            if session["name"] is not None:
                operator.call("session.close", session=session["session"])
        wait_until(lambda: not any(held_by(operator).values()), seconds=20)


@pytest.fixture
def connect(start_daemon, tiny_model):
    """Starts a daemon of the test's own, and gives it with a connection: connect(sessions=3)."""

    def start(model=None, **options):
        daemon = start_daemon(model or tiny_model("llama"), **options)
        return daemon, Wire(daemon.socket)

    return start


def held_by(wire):
    status = wire.call("status")
    return {
        "sessions": status["sessions"]["open"],
        "bytes": status["memory"]["buffered_bytes"],
        "turns": status["scheduler"]["running"] + status["scheduler"]["waiting"],
        "blocks": status["kv"]["active_blocks"],
    }


def start_unending(wire, session, stream=1, text="go on", **options):
    """Returns the request's id once the turn has begun to reply."""
    request = wire.send("session.chat", session=session, text=text, stream=stream, **UNENDING, **options)
    wire.await_text(stream, 12)
    return request


def chat_request(session, text, **options):
    return "session.chat", {"session": session, "text": text, "max_tokens": 4, "temperature": 0} | options


def computed(reply):
    return reply["usage"]["prompt_tokens"] - reply["usage"]["cached_tokens"]


def spelling(text):
    """Turn options under which the reply is exactly `text`."""
    return {"grammar": "root ::= " + " ".join(f'"\\U{ord(char):08x}"' for char in text), "max_tokens": 200}


def restart(daemon, **changed):
    """Kills the daemon, starts it on the same state, and gives a connection."""
    daemon.kill()
    return Wire(daemon.start(**changed).socket)


def stored_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
