"""Granite with default settings on the emulated 512 MB board, beside an application that takes most of it."""

import pytest

from llmuxd.protocol.limits import MIB
from support.emulator import PATIENCE_S
from support.models import granite_model_path

pytestmark = [pytest.mark.board, pytest.mark.timeout(3 * PATIENCE_S)]

NEIGHBOUR_MIB = 280
# One program, since an unnamed session ends with its connection.
STORY = f"""
    import os, signal, subprocess, time
    from pathlib import Path
    from llmuxd.board.kernel_files import read_counters

    def note(moment, **facts):
        status = client.status()
        result[moment] = facts | read_counters(Path("/proc/meminfo"), "MemAvailable") | {{
            "sleep": status["sleep"],
            "resident": status["memory"]["resident_bytes"],
            "reclaimable": status["memory"]["reclaimable_bytes"],
        }}

    def say(moment, text, **options):
        started = time.monotonic()
        try:
            reply = session.chat(text, temperature=0, **options)
            facts = {{"text": reply.text, **reply.usage}}
        except llmuxd.LlmuxdError as error:
            facts = {{"error": error.code, "message": str(error)}}
        note(moment, seconds=round(time.monotonic() - started), **facts)

    result = {{}}
    session = client.open("Answer in one word.")
    say("before", "My cat is called Biscuit, and she lives with me in Oslo. Where do I live?", max_tokens=3)
    while client.status()["scheduler"]["state"] != "idle":
        time.sleep(1)
    time.sleep(10)
    note("idle")

    # Stopped, since a real board's neighbour would be done before the daemon could look.
    daemon = next(int(task.parent.name) for task in Path("/proc").glob("*/task") if task.owner() == "llmuxd")
    os.kill(daemon, signal.SIGSTOP)
    # It fills its buffer in one system call, and holds it for as long as nobody empties the pipe.
    command = ["busybox", "dd", "if=/dev/zero", "bs={NEIGHBOUR_MIB}M", "count=1"]
    neighbour = subprocess.Popen(command, stdout=subprocess.PIPE)
    neighbour.stdout.read(1)
    result["at once"] = read_counters(Path("/proc/meminfo"), "MemAvailable")
    os.kill(daemon, signal.SIGCONT)
    note("taken")
    time.sleep(10)
    note("settled")
    say("meanwhile", "Is it raining?", max_tokens=2, timeout_ms=60_000)
    result["neighbour"] = read_counters(Path(f"/proc/{{neighbour.pid}}/smaps_rollup"), "Anonymous")
    neighbour.terminate()
    neighbour.wait()

    say("after", "What is my cat called?", max_tokens=4)
    result["history"] = len(session.history())
"""


@pytest.mark.parametrize(
    ("init", "kernel_arguments"),
    [("systemd", ""), ("busybox", ""), ("busybox", "transparent_hugepage=never")],
    ids=["systemd", "no-psi-or-cgroups", "nor-huge-pages"],
)
def test_a_neighbour_takes_the_memory_and_gives_it_back_and_the_session_goes_on(boot, init, kernel_arguments):
    board = boot(init, kernel_arguments, granite=granite_model_path())
    try:
        has_psi_and_cgroups = board.attempt("cat /proc/pressure/memory /sys/fs/cgroup/memory.stat")[0] == 0
        print(board.run("/data/bundle/install.sh --model /data/granite.gguf"))
        story = board.app(STORY)
        print(*story.items(), board.daemon_log(), sep="\n")
        assert board.run("grep oom_kill /proc/vmstat") == "oom_kill 0"
    finally:
        board.cut_power()
    before, after = story["before"], story["after"]
    assert has_psi_and_cgroups == (init == "systemd")
    assert story["neighbour"]["Anonymous"] >= NEIGHBOUR_MIB * MIB
    assert story["meanwhile"].get("error") in ("out_of_memory", "timeout")
    assert "Oslo" in before["text"] and "Biscuit" in after["text"] and story["history"] == 5
    # What the kernel took before it could be saved is rightly computed again.
    known = before["prompt_tokens"] + before["completion_tokens"] - 1
    print(f"{max(0, known - after['cached_tokens'])} of the history's {known} tokens were read again")
