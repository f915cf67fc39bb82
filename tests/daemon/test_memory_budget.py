"""Peak resident size stays within --memory."""

import contextlib
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from llmuxd import LlmuxdError
from llmuxd.daemon.memory.plan import MAX_STORED_BLOCKS
from llmuxd.daemon.runtime.kv.block_files import block_path
from llmuxd.daemon.runtime.kv.owners import SYSTEM
from llmuxd.daemon.runtime.kv.spans import KEY_BYTES, Span
from llmuxd.protocol.codec import encode_request
from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.greedy import greedy_app
from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.wire import Wire


def peak_bytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def test_a_model_that_cannot_fit_is_refused_with_the_arithmetic_and_a_budget_that_works(smol_model):
    def check(memory):
        command = [
            Path(sys.executable).with_name("llmuxd"),
            "--check",
            "--model",
            smol_model,
            "--memory",
            memory,
        ]
        return subprocess.run(command, capture_output=True, text=True)

    refusal = check("150M")
    (line,) = refusal.stderr.splitlines()
    assert refusal.returncode == 1
    assert "does not fit in 150 MiB" in line and "136 weights + " in line
    assert check(line.split("--memory ")[1].split(";")[0]).returncode == 0


def test_the_default_budget_is_no_more_than_an_8192_token_pool_needs(start_daemon, tiny_model):
    with start_daemon(tiny_model()).client() as client:
        status = client.status()
    assert status["kv"]["total_blocks"] * status["kv"]["block_tokens"] == 8192
    assert status["memory"]["budget_bytes"] == sum(status["memory"]["plan"].values())


@pytest.mark.timeout(900)
@pytest.mark.parametrize("mib", [320, 234], ids=["roomy", "least buffers and Q8_0 KV"])
def test_with_every_limit_filled_the_peak_is_within_the_plan(mib, start_daemon, smol_model):
    daemon = start_daemon(smol_model, memory=f"{mib}M", sessions_per_client=256, connections_per_client=256)
    rng = random.Random(1)
    # A full disk index. Only the files' names are read.
    daemon.stop()
    (blocks,) = (daemon.state_dir / "kv").iterdir()
    for index in range(MAX_STORED_BLOCKS):
        span = Span(rng.randbytes(KEY_BYTES), 32 * index, 32 * index + 32, bytes.fromhex(blocks.name))
        (blocks.parent / block_path(span, SYSTEM)).touch()
    daemon.start(unread_output_timeout_ms=900_000)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(daemon.client())

        def connect():
            raw = stack.enter_context(socket.socket(socket.AF_UNIX))
            raw.connect(str(daemon.socket))
            return raw

        def send(*requests, unfinished=b""):
            raw = connect()
            raw.settimeout(0.05)
            with contextlib.suppress(TimeoutError):
                raw.sendall(b"".join(encode_request(1, *request) for request in requests) + unfinished)

        # The engine's buffers: full chunks, every logit row, the samplers, a grammar and the staging slots.
        client.open(system="Count the words. " * 70).chat("one", max_tokens=2, json_schema={"type": "string"})
        streams = [client.stream(prompt=f"{index} a b c d", max_tokens=3, top_k=0) for index in range(16)]
        for stream in streams:
            list(stream)
        # SQLite's cache.
        for index in range(20):
            client.open(name=str(index)).append("user", " " * 16_000)
        # The tokenizer's caches and the grammar cache at their largest.
        with greedy_app(daemon.socket, "tokenizing", emoji=True):
            pass
        for index in range(12):
            words = [f"{index}-{rng.random()}" for _ in range(1200)]
            client.generate(prompt="a", max_tokens=1, json_schema={"enum": words})
        # The schema that takes most to compile.
        schema = {"pattern": "a.{200}b+$", "minLength": 300, "maxLength": 5000}
        with pytest.raises(LlmuxdError, match="too complex"):
            client.generate(prompt="a", json_schema=schema)
        # The message that is largest once decoded. Its last byte comes when the buffers are full.
        params = {"text": "x" * 1_000_000 + "🌡", "more": [{"k": index} for index in range(5000)]}
        largest, late = encode_request(1, "tokenize", params), connect()
        late.sendall(largest[:-1])
        # Histories: long runs of spaces are many bytes for few tokens, and one emoji makes each byte four.
        sessions = []
        with pytest.raises(LlmuxdError, match="busy"):
            for index in range(300):
                sessions.append(client.open())
                sessions[-1].append("user", f"{index}🌡" + " " * 16_000)
        for _ in range(100):
            send(*[("session.history", {"session": sessions[0].id})] * 40)
        for _ in range(40):
            send(*[("generate", {"prompt": "🌡" + " " * 30_000, "priority": "background"})] * 8)
        for _ in range(90):
            send(unfinished=encode_request(1, "tokenize", {"text": "x" * 1_000_000})[:-1])
        with Wire(daemon.socket, uid=os.getuid()) as other:
            assert "too complex" in other.refusal("generate", prompt="a", json_schema=schema)["message"]
        # One process cannot fill the reserves.
        for kind in ("histories", "huge turns", "huge turns", "long turns"):
            stack.enter_context(greedy_app(daemon.socket, kind, "background", emoji=True))
        limit = client.hello()["limits"]["buffer_bytes"]
        wait_until(lambda: client.status()["memory"]["buffered_bytes"] > 0.8 * limit)
        late.sendall(largest[-1:])
        assert late.recv(4096).startswith(b"\x94\x01\x01")
        plan = client.status()["memory"]["plan"]
        print(f"peak {peak_bytes(daemon) / MIB:.1f} MiB, plan {sum(plan.values()) / MIB:.1f} MiB")
        assert peak_bytes(daemon) <= sum(plan.values()) <= mib * MIB
        assert "buffer space" in client.diagnostics()["snapshots"][-1]["reason"]


def test_histories_that_are_unloaded_are_not_kept_alive_by_reading_ahead(start_daemon, tmp_path):
    write_tiny_model(model := tmp_path / "long.gguf", "llama", context=65_536)
    daemon = start_daemon(model, context=65_536, buffer_bytes="8M")
    with daemon.client() as client:

        def append(numbers):
            for number in numbers:
                client.open(name=str(number)).append("user", "🌡" + " " * 60_000)
            return client.status()["memory"]["resident_bytes"]

        when_full = append(range(16))
        # These would hold 24 MiB.
        assert append(range(16, 64)) < when_full + 8 * MIB


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")
def test_a_snapshot_shows_other_users_sequences_only_to_an_operator(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model(), message_bytes="4K", buffer_bytes="540K")
    daemon.directory.parent.chmod(0o755)
    daemon.socket.chmod(0o666)
    with daemon.client() as client, Wire(daemon.socket, uid=40_001) as other:
        client.generate(prompt="hello", max_tokens=1)
        with pytest.raises(LlmuxdError, match="buffers are full"):
            for _ in range(100):
                client.open().append("user", "🌡" + " " * 3000)
        (whole,), (shown,) = client.diagnostics()["snapshots"], other.call("diagnostics")["snapshots"]
    assert whole["sequences"] and shown == whole | {"sequences": []}
