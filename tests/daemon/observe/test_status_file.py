import json

from llmuxd.daemon.observe.status_file import StatusFile

OK = {"state": "ok", "score": 100, "cause": None}
HOT = {"state": "degraded", "score": 90, "cause": "heat"}


def test_it_is_replaced_whole_and_only_on_change(tmp_path):
    path = tmp_path / "status"
    status_file = StatusFile(path)
    status_file.update(OK, 0)
    with path.open() as reader:
        inode = path.stat().st_ino
        status_file.update(dict(OK), 0)
        assert path.stat().st_ino == inode
        status_file.update(HOT, 2)
        assert json.load(reader) == {"level": 0, **OK}
    assert json.loads(path.read_text()) == {"level": 2, **HOT}
    status_file.remove()
    assert not list(tmp_path.iterdir())


def test_a_failed_write_is_logged_once_and_tried_again(tmp_path, caplog):
    path = tmp_path / "later/status"
    status_file = StatusFile(path)
    status_file.update(OK, 0)
    status_file.update(HOT, 1)
    assert len(caplog.records) == 1
    path.parent.mkdir()
    status_file.update(HOT, 1)
    assert json.loads(path.read_text())["cause"] == "heat"


def test_it_does_not_write_through_a_planted_link(tmp_path):
    victim = tmp_path / "victim"
    victim.write_text("precious")
    (tmp_path / ".status.new").symlink_to(victim)
    StatusFile(tmp_path / "status").update(OK, 0)
    assert victim.read_text() == "precious"
    assert json.loads((tmp_path / "status").read_text())["state"] == "ok"


def test_only_a_status_file_left_by_a_daemon_is_replaced(tmp_path, caplog):
    path = tmp_path / "status"
    StatusFile(path).update(HOT, 3)
    StatusFile(path).update(OK, 0)
    assert json.loads(path.read_text())["level"] == 0
    path.write_text("my notes")
    status_file = StatusFile(path)
    status_file.update(OK, 0)
    status_file.remove()
    assert path.read_text() == "my notes"
    assert "another file has that name" in caplog.text


def test_the_daemon_keeps_one_beside_its_socket(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    path = daemon.socket.with_name("status")
    assert json.loads(path.read_text()).keys() == {"level", "state", "score", "cause"}
    daemon.stop()
    assert not path.exists()
