import asyncio
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from llmuxd.protocol.codec import encode_error, encode_notification, encode_response
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import MIB
from llmuxd.tools.soak.command import main
from llmuxd.tools.soak.gauges import Gauges
from llmuxd.tools.soak.link import Link, Tally
from llmuxd.tools.soak.parts import Soak
from llmuxd.tools.soak.run import Length
from llmuxd.tools.soak.verdict import describe, judge

CLEAN_LOG = "llmuxd: stopped\n"


@pytest.fixture(scope="module")
def short_soak(tiny_model):
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        soak = Soak(Path(directory), tiny_model(), {"threads": 1}, print)
        return asyncio.run(soak.mix(Length(turns=1200)))


def test_a_short_soak_passes_under_real_pressure(short_soak):
    outcome, checks = short_soak
    assert [str(check) for check in checks if check.passed is False] == []
    kv, scheduler = outcome.status["kv"], outcome.status["scheduler"]
    assert kv["evicted_blocks"] and kv["disk_hit_rate"] and scheduler["suspensions"]
    assert {"length", "stop", "aborted", "timeout", "invalid_request"} <= outcome.tally.outcomes.keys()
    assert {"fork", "disconnect", "send_garbage", "barge_in"} <= outcome.tally.actions.keys()
    assert describe(outcome)[0].startswith(f"{outcome.tally.turns} turns in ")


def failed(outcome, log=CLEAN_LOG, stray_files=()):
    files = ["block.system"] * outcome.status["kv"]["disk_blocks"] + list(stray_files)
    return [check.name for check in judge(outcome, log, files) if check.passed is False]


def test_the_verdict_sees_each_kind_of_leak(short_soak):
    outcome = short_soak[0]
    after, status = outcome.after, outcome.status
    assert failed(outcome) == []
    assert failed(outcome, log="") == ["no crash or internal error"]
    traceback = 'llmuxd: KeyError at\nllmuxd:   File "pool.py"\n'
    assert failed(outcome, log=traceback + CLEAN_LOG) == ["no crash or internal error"]
    assert failed(outcome, stray_files=["block.7"]) == ["everything returned"]
    leaky = status | {"kv": status["kv"] | {"active_blocks": 1}}
    assert failed(replace(outcome, status=leaky)) == ["everything returned"]
    for change, name in (
        ({"descriptors": outcome.before.descriptors + 1}, "descriptors flat"),
        ({"threads": after.threads + 1}, "threads flat"),
        ({"peak_bytes": status["memory"]["budget_bytes"] + 1}, "peak memory within the budget"),
    ):
        assert failed(replace(outcome, after=after._replace(**change))) == [name]


@pytest.mark.parametrize("turns_per_reading", [2000, 40_000])
@pytest.mark.parametrize(("bytes_per_turn", "failures"), [(0, []), (10, ["growth under 1 MiB"])])
def test_ten_bytes_a_turn_is_growth_and_warming_up_is_not(
    short_soak, bytes_per_turn, failures, turns_per_reading
):
    outcome, gauges = short_soak[0], Gauges(os.getpid())
    gauges.readings = [
        outcome.after._replace(turns=turns, private_bytes=min(5 * MIB, 500 * turns) + bytes_per_turn * turns)
        for turns in range(0, 200_001, turns_per_reading)
    ]
    assert failed(replace(outcome, gauges=gauges)) == failures


def reply(tag, text):
    return encode_response(tag, {"text": text, "finish": "length"})


def token(tag, text):
    return encode_notification("token", {"stream": tag, "text": text})


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda tag: reply(tag, "") * 2, "one response to each request"),
        (lambda tag: token(tag, "a") + reply(tag, "ab"), "the streamed text to be the reply"),
        (lambda tag: reply(tag, "") + token(tag, "late"), "no open stream"),
        (lambda tag: encode_error(tag, LlmuxdError(Code.INTERNAL, "oops")), "generate to succeed"),
        (lambda tag: b"", "hung up"),
    ],
)
def test_the_link_sees_a_broken_promise(answer, complaint):
    async def first_fault(socket):
        faults = asyncio.Queue()

        def serve(reader, writer):
            writers.put_nowait(writer)

        writers = asyncio.Queue()
        async with await asyncio.start_unix_server(serve, socket):
            link = await Link.open(socket, Tally(faults.put_nowait))
            writer = await writers.get()
            writer.write(answer(link.call("generate", prompt="A", stream=True).tag))
            writer.write_eof()
            await link.lost.wait()
            writer.close()
            return faults.get_nowait()

    with tempfile.TemporaryDirectory(prefix="llmuxd-") as directory:
        assert complaint in str(asyncio.run(first_fault(Path(directory) / "socket")))


def test_a_daemon_that_cannot_start_fails_the_soak_with_its_reason(capsys):
    assert main(["--tiny", "--memory", "2M"]) == 1
    assert "does not fit" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments", [["--turns", "0"], ["--model", "missing.gguf"], ["--other", "missing.gguf", "--tiny"]]
)
def test_a_bad_argument_is_named(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert arguments[1] in capsys.readouterr().err.splitlines()[-1]


def test_it_needs_no_extras():
    program = "import sys, llmuxd.tools.soak.command; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "gguf", "rich", "matplotlib", "jsonschema", "huggingface_hub"} & set(loaded)
