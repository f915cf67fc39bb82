"""Each bundle under qemu-user, on the oldest CPU that it is meant for and on one that it is not."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from llmuxd import Client
from llmuxd.tools.bundle.install_files import Program
from support.arm_root import debian_root
from support.emulator import PATIENCE_S

pytestmark = [pytest.mark.board, pytest.mark.timeout(3 * PATIENCE_S)]


def python_on(cpu):
    emulator, architecture = ("arm", "armhf") if cpu in ("cortex-a7", "cortex-a9") else ("aarch64", "arm64")
    root = debian_root(architecture)
    return [f"qemu-{emulator}-static", "-cpu", cpu, "-L", root, root / "usr/bin/python3", "-I"]


@pytest.fixture
def unpack(bundle):
    """Lays a bundle out as its installer does, in a directory whose path is short enough for a socket."""
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as name:
        root = Path(name)

        def unpack_bundle(target):
            shutil.unpack_archive(bundle(target), root / "unpacked")
            program = Program(root, root)
            program.stage(next((root / "unpacked").iterdir()), target)
            program.switch_to_staged()
            return program.directory

        yield unpack_bundle


def chat(directory, cpu, model, text, max_tokens):
    socket = directory / "llmuxd.sock"
    options = ["--model", model, "--socket", socket, "--state-dir", directory / "state", "--threads", "1"]
    # The emulator's own memory counts as the daemon's.
    options += ["--memory", "600M", "--context", "256"]
    with subprocess.Popen([*python_on(cpu), directory / "bin/llmuxd", *options]) as daemon:
        try:
            with Client(socket, connect_timeout=300) as client:
                reply = client.open("Be brief.").chat(text, max_tokens=max_tokens, temperature=0)
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
    return reply


def test_a_cortex_a9_chats_with_pure_python_msgpack(unpack, smol_model):
    directory = unpack("cortex-a9")
    assert not list(directory.glob("packages/msgpack/*.so"))
    assert "Paris" in chat(directory, "cortex-a9", smol_model, "What is the capital of France?", 8).text


@pytest.mark.parametrize("target", ["cortex-a7", "cortex-a53"])
def test_the_other_bundles_run_on_their_cpus(unpack, tiny_model, target):
    reply = chat(unpack(target), target, tiny_model("llama"), "Hi", 4)
    assert (reply.finish, reply.usage["completion_tokens"]) == ("length", 4)


@pytest.mark.parametrize("cpu", ["cortex-a9", "cortex-a53"])
def test_the_vector_arithmetic_of_collections_works(unpack, cpu):
    script = """
import sys; sys.path[:0] = sys.argv[1:]
from array import array
from llmuxd.daemon.retrieval.classifier import Classifier
from llmuxd.daemon.retrieval.examples import gather
from llmuxd.daemon.runtime.engine.matrix import pack, zeros
axes = [array("f", (index == axis for index in range(64))) for axis in (0, 40)]
label, score = Classifier(gather(pack(zeros(64)), zip("ab", map(pack, axes)), 64)).rank(axes[1])[0]
print(label, round(score, 2))
"""
    output = subprocess.check_output([*python_on(cpu), "-c", script, unpack(cpu) / "packages"], text=True)
    assert output == "b 0.91\n"


@pytest.mark.parametrize("cpu", ["cortex-a9", "cortex-a53"])
def test_the_cross_compiled_psutil_reads_the_machine(unpack, cpu):
    script = "import sys; sys.path[:0] = sys.argv[1:]; import psutil; print(psutil.Process().cpu_affinity())"
    output = subprocess.check_output([*python_on(cpu), "-c", script, unpack(cpu) / "packages"], text=True)
    assert output == f"{sorted(os.sched_getaffinity(0))}\n"


@pytest.mark.parametrize(
    ("target", "cpu", "message"),
    [
        ("cortex-a7", "cortex-a9", "this CPU lacks vfpv4, idivt; use the cortex-a9 bundle"),
        ("cortex-a55", "cortex-a53", "this CPU lacks atomics, asimddp, asimdhp; use the cortex-a53 bundle"),
        ("cortex-a53", "cortex-a7", "this Python is 32-bit; use the cortex-a7 bundle"),
    ],
)
def test_a_bundle_on_the_wrong_cpu_names_the_right_one(unpack, target, cpu, message):
    result = subprocess.run([*python_on(cpu), unpack(target) / "bin/llmuxd"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"llmuxd: this bundle is for {target}, but {message}\n")
