"""A state directory that is full, read-only, or fails every write."""

import contextlib
import ctypes
import os
import resource
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from llmuxd import LlmuxdError
from llmuxd.protocol.limits import MIB
from support.daemon import wait_until
from support.retrieval import found, notes, put, start_minilm
from support.turns import SHORT

CLONE_NEWNS = 0x20000


class SmallDisk:
    """A tmpfs in a mount namespace that holds one thread, and the processes that the thread starts."""

    def __init__(self, path, thread):
        self.path = path
        self.inside = lambda work, **keywords: thread.submit(work, **keywords).result()
        if self.inside(lambda: ctypes.CDLL(None).unshare(CLONE_NEWNS)) != 0:
            pytest.skip("a private mount namespace needs CAP_SYS_ADMIN")
        self.mount("--make-rprivate", "/")
        self.mount("-t", "tmpfs", "-o", "size=32M", "tmpfs", path)

    def mount(self, *arguments):
        self.inside(lambda: subprocess.run(["mount", "--no-mtab", *arguments], check=True))

    def leave_free(self, size):
        def resize_ballast():
            # It fails if the daemon takes some of the space in between.
            with open(self.path / "ballast", "wb") as ballast, contextlib.suppress(OSError):
                if (excess := shutil.disk_usage(self.path).free - size) > 0:
                    os.posix_fallocate(ballast.fileno(), 0, excess)
            return shutil.disk_usage(self.path).free <= size

        wait_until(lambda: self.inside(resize_ballast))

    def block_files(self):
        return self.inside(lambda: list(self.path.glob("state/kv/*/*")))


@pytest.fixture
def disk(tmp_path):
    with ThreadPoolExecutor(1) as thread:
        yield SmallDisk(tmp_path, thread)


@pytest.fixture
def on_disk(disk, start_cramped):
    return disk.inside(start_cramped, state_dir=disk.path / "state")


def crowd(client, tag):
    """Opens more sessions than the pool holds, so that their KV is spilled."""
    sessions = [client.open() for _ in range(8)]
    for number, session in enumerate(sessions):
        assert session.chat(f"{number} {tag} " * 20, **SHORT).finish == "length"
    return sessions


def kv(client):
    return client.status()["kv"]


def assert_refused_and_unchanged(session):
    history = session.history()
    for change in (lambda: session.chat("Lost?", **SHORT), lambda: session.append("user", "Lost?")):
        with pytest.raises(LlmuxdError) as refusal:
            change()
        assert refusal.value.code == "storage"
        assert session.history() == history


def history_after_a_kill(daemon, start, name):
    daemon.kill()
    start()
    with daemon.client() as client:
        return client.open(name=name).history()


def test_spilling_stops_short_of_a_full_disk_and_turns_go_on(disk, on_disk):
    disk.leave_free(MIB)
    with on_disk.client() as client:
        sessions = crowd(client, "first")
        wait_until(lambda: kv(client)["disk"] == "disk full")
        assert kv(client)["bytes_written"] == 0
        assert sessions[0].chat("Still there?", **SHORT).finish == "length"
        assert client.open(name="diary").chat("And this?", **SHORT).finish == "length"
    assert "disk full" in on_disk.log()


def test_kv_is_deleted_to_make_room_for_a_transcript(disk, on_disk):
    with on_disk.client() as client:
        diary = client.open(name="diary")
        sessions = crowd(client, "first")
        wait_until(lambda: client.status()["scheduler"]["state"] == "idle")
        wait_until(lambda: len(disk.block_files()) == kv(client)["disk_blocks"] >= 10)
        disk.leave_free(0)
        assert diary.chat("Keep this.", **SHORT).finish == "length"
        assert kv(client)["disk_blocks"] == 0
        assert sessions[0].chat("Recomputed?", **SHORT).finish == "length"
        history = diary.history()
    assert len(history) == 2
    assert history_after_a_kill(on_disk, lambda: disk.inside(on_disk.start), "diary") == history


def test_a_full_disk_fails_durable_turns_alone_and_they_resume_with_space(disk, on_disk):
    with on_disk.client() as client:
        diary = client.open(name="diary")
        diary.chat("One.", **SHORT)
        disk.leave_free(0)
        assert_refused_and_unchanged(diary)
        with pytest.raises(LlmuxdError, match=r"storage: .*full"):
            client.open(name="another")
        assert [info["name"] for info in client.sessions()] == ["diary"]
        assert client.open().chat("No disk needed.", **SHORT).finish == "length"
        disk.leave_free(32 * MIB)
        diary.chat("Two.", **SHORT)
        history = diary.history()
    assert [message["text"] for message in history[::2]] == ["One.", "Two."]
    assert history_after_a_kill(on_disk, lambda: disk.inside(on_disk.start), "diary") == history


def test_closing_works_on_a_full_disk_and_frees_space_each_time(disk, start_daemon, tiny_model):
    options = {"state_dir": disk.path / "state", "kv_disk_bytes": 0, "context": 8192}
    daemon = disk.inside(lambda: start_daemon(tiny_model(), **options))
    with daemon.client() as client:
        sessions = [client.open("x" * 7000, name=f"diary {number}") for number in range(4)]
        for session in sessions[:3]:
            disk.leave_free(0)
            session.close()
            assert disk.inside(lambda: shutil.disk_usage(disk.path).free) > 0
    disk.leave_free(0)
    daemon.kill()
    disk.inside(daemon.start)
    with daemon.client() as client:
        assert [info["name"] for info in client.sessions()] == ["diary 3"]
        client.open(name="diary 3").close()


def test_the_daemon_stops_and_starts_on_a_full_disk(disk, on_disk):
    with on_disk.client() as client:
        diary = client.open(name="diary")
        diary.chat("One.", **SHORT)
        history = diary.history()
    disk.leave_free(0)
    assert on_disk.stop() == 0
    disk.inside(on_disk.start)
    with on_disk.client() as client:
        assert client.open(name="diary").history() == history
        assert diary.id < client.open().id < 2**53


def test_a_read_only_disk_serves_what_it_holds_and_recovers(disk, on_disk):
    with on_disk.client() as client:
        client.open(name="diary").chat("One.", **SHORT)
    assert on_disk.stop() == 0
    files = disk.block_files()
    disk.mount("-o", "remount,ro", disk.path)
    disk.inside(on_disk.start)
    with on_disk.client() as client:
        diary = client.open(name="diary")
        assert diary.history()[0]["text"] == "One."
        assert_refused_and_unchanged(diary)
        crowd(client, "first")
        wait_until(lambda: kv(client)["disk"] == "read-only file system")
        assert disk.block_files() == files
        disk.mount("-o", "remount,rw", disk.path)
        diary.chat("Two.", **SHORT)
        assert len(diary.history()) == 4


@contextlib.contextmanager
def failing_writes(daemon):
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    yield
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)


def test_writes_that_begin_to_fail_lose_nothing(start_cramped):
    daemon = start_cramped()
    with daemon.client() as client:
        diary = client.open(name="diary")
        diary.chat("One.", **SHORT)
        with failing_writes(daemon):
            assert_refused_and_unchanged(diary)
            crowd(client, "first")
            wait_until(lambda: kv(client)["disk"] == "file too large")
            wait_until(lambda: not list(daemon.state_dir.glob("kv/*/*")))
        diary.chat("Two.", **SHORT)
        history = diary.history()
    assert [message["text"] for message in history[::2]] == ["One.", "Two."]
    assert history_after_a_kill(daemon, daemon.start, "diary") == history


def test_a_full_disk_refuses_a_put_whole_and_still_erases_a_collection(disk, start_daemon, tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    _, wire = disk.inside(lambda: start_minilm(start_daemon, models, state_dir=disk.path / "state"))
    put(wire, "small", notes(3))
    # Several times the spare space, with only one text to embed.
    for part in range(4):
        put(wire, "large", [{"id": f"{part}/{n}", "text": "secret" + " " * 2000} for n in range(400)])
    disk.leave_free(0)
    assert wire.refusal("collection.put", name="small", items=notes(100))["code"] == "storage"
    assert wire.call("collection.remove", name="small", ids=["2"])["count"] == 2
    assert found(wire, "small", "note 1") == ["1", "0"]
    disk.leave_free(0)
    assert wire.call("collection.remove", name="large")["removed"] == 1600
    assert b"secret" not in disk.inside((disk.path / "state/collections.db").read_bytes)
    assert put(wire, "small", notes(100))["count"] == 100
