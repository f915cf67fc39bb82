import signal

import pytest

from support.daemon import wait_until
from support.tiny_daemon import UNENDING, chat_request, restart, start_unending, stored_files
from support.wire import Wire


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_unfinished_turns_end_as_shutting_down_and_it_exits_0(start_daemon, tiny_model, number):
    daemon = start_daemon(tiny_model())
    wire = Wire(daemon.socket)
    session = wire.open(name="notes")
    wire.chat(session, "acknowledged")
    history = wire.history(session)
    running = start_unending(wire, session)
    others = wire.send_together(
        chat_request(session, "waiting"),
        ("session.reset", {"session": session}),
        ("generate", {"prompt": "go", **UNENDING}),
    )
    wire.call("hello")
    daemon.process.send_signal(number)
    assert {wire.error(id)["code"] for id in (running, *others)} == {"shutting_down"}
    assert wire.error(running)["text"] == wire.streamed(1)
    assert wire.read_to_end() == []
    assert daemon.process.wait(60) == 0
    assert not daemon.socket.exists()
    assert restart(daemon).history(session) == history


def test_stalled_and_half_finished_clients_do_not_hold_it_up(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    stalled, unfinished, wire = (Wire(daemon.socket) for _ in range(3))
    session = stalled.open(system="x" * 7000)
    stalled.send_together(*[("session.history", {"session": session})] * 200)
    unfinished.socket.sendall(b"\x94\x00\x01")
    wait_until(lambda: wire.call("status")["memory"]["buffered_bytes"] > 256 * 1024)
    assert daemon.stop() == 0
    assert "stopping before" not in daemon.log()


def test_nothing_of_an_unnamed_sessions_turns_is_left_on_disk(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), kv_tokens=512)

    def spill(wire):
        for digit in "1234":
            wire.chat(wire.open(), digit * 300)
        wait_until(lambda: stored_files(daemon.state_dir / "kv"))

    wire = Wire(daemon.socket)
    spill(wire)
    wire = restart(daemon)
    wait_until(lambda: not stored_files(daemon.state_dir / "kv"))
    spill(wire)
    assert daemon.stop() == 0
    assert not stored_files(daemon.state_dir / "kv")
