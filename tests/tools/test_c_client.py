"""The C library, under AddressSanitizer and UndefinedBehaviorSanitizer, against the real daemon."""

import json
import os
import random
import socket
import subprocess
from pathlib import Path

import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_adapter
from support.models import granite_model_path
from support.shelf import ALIAS, ALIASED
from support.turns import WEATHER_TOOL

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    probe = "pkg-config --exists msgpack-c || pkg-config --exists msgpack"
    if subprocess.run(probe, shell=True, capture_output=True).returncode and "CI" not in os.environ:
        pytest.skip("the C client needs pkg-config and msgpack-c (Debian: libmsgpack-dev)")
    directory = tmp_path_factory.mktemp("c")
    flags = "CFLAGS=-g -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"
    targets = ["all", directory / "c_client_checks"]
    make = ["make", "-s", "-C", HERE.parents[1] / "tools/c", f"BUILD={directory}", f"VPATH={HERE}", flags]
    subprocess.run([*make, *targets], check=True)
    return directory


def run(program, path, *arguments, status=0):
    env = os.environ | {"LLMUXD_SOCKET": str(path)}
    done = subprocess.run([program, *arguments], env=env, capture_output=True, text=True, errors="replace")
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def check(build):
    return lambda *arguments, **options: run(build / "c_client_checks", *arguments, **options)


def test_the_example(build, daemon):
    lines = run(build / "example", daemon.socket).splitlines()
    assert "Paris" in lines[0]
    assert lines[-2].startswith("topic: ")
    assert json.loads(lines[-1]) in ({"lamp": "on"}, {"lamp": "off"})


@pytest.mark.parametrize("scenario", ["chat_and_choose", "losses_are_told", "event_loop", "errors"])
def test_scenario(check, daemon, scenario):
    assert check(daemon.socket, scenario) == ""


def test_another_thread_aborts_and_keeps_what_was_spoken(check, daemon):
    id, first_byte = check(daemon.socket, "barge_in", "from C").split(" ", 1)
    with daemon.client() as client:
        session = client.open(name="from C")
        assert (session.id, session.history()[-1]["text"]) == (int(id), first_byte)
        session.close()


def test_a_killed_daemon_is_an_error_and_no_signal(check, start_daemon, smol_model):
    daemon = start_daemon(smol_model)
    assert check(daemon.socket, "lost_daemon", str(daemon.process.pid)) == ""


def test_tool_calls_arrive_as_json(check, start_daemon):
    daemon = start_daemon(granite_model_path(), memory="420M")
    name, arguments = check(daemon.socket, "tools", json.dumps([WEATHER_TOOL])).split(" ", 1)
    assert (name, json.loads(arguments)) == ("get_weather", {"city": "Oslo"})
    tools = json.dumps([WEATHER_TOOL, {"name": "get_time"}])
    assert check(daemon.socket, "examples_and_calls", tools) == "get_weather get_time "


@pytest.mark.parametrize("scenario", ["embeddings", "collections"])
def test_retrieval(check, minilm_daemon, scenario):
    assert check(minilm_daemon.socket, scenario) == ""


def test_an_adapter_is_used_and_a_broken_file_is_told(check, shelf):
    write_tiny_adapter(shelf.options["model_dir"] / "tuned.gguf")
    (shelf.options["model_dir"] / "broken.gguf").write_text("not a model")
    [line] = check(shelf.socket, "adapter_and_problems", "tuned").splitlines()
    assert line.startswith("broken: ") and "GGUF" in line


def test_models_sleep_and_wake(check, shelf):
    assert check(shelf.socket, "models_and_sleep", ALIAS) == f"{ALIASED} {ALIAS}"


def test_reasons_for_not_connecting(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no daemon is listening on absent.sock" in check("absent.sock", "errors", status=1)
    assert "too long" in check("x" * 108, "errors", status=1)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind("silent.sock")
        silent.listen()
        assert "did not answer in time" in check("silent.sock", "errors", status=1)


def convert(check, texts):
    return check("unused.sock", "json", *texts).split("\n")[:-1]


def test_json_means_the_same_after_a_trip_through_msgpack(check):
    value = {
        "温度 🌡": ['é"\\/\b\f\n\r\t\0', "", 0, -1, 2**63 - 1, -(2**63), 0.1, 1 / 3, -1e-300],
        "": [{}, [], None],
    }
    texts = [json.dumps(value), json.dumps(value, ensure_ascii=False)]
    texts.append("\ufeff" + json.dumps(value, indent="\t").replace("\n", "\r\n") + "\r\n")
    assert list(map(json.loads, convert(check, texts))) == [value] * 3


def test_what_is_not_json_is_refused(check):
    texts = [
        "",
        "{",
        '{"a"}',
        '{"a":1,}',
        "[1,]",
        "[,1]",
        "[1 2]",
        "{} x",
        "{1:2}",
        '"a',
        '"\\',
        '"\\x"',
        "nan",
    ]
    texts += [
        '"\\u12"',
        '"\\ud83c"',
        '"\\udf21\\udf21"',
        '"a\nb"',
        "0x10",
        "01",
        "2.",
        ".5",
        "+1",
        "1e",
        "-",
        "[" * 100_000,
    ]
    assert convert(check, texts) == ["bad"] * len(texts)


def test_damaged_json_is_read_as_python_reads_it(check):
    rng = random.Random(1)
    sound = '{"a": [true, null, -12, "x\\u00e9\\ud83c\\udf21\\n"], "b": {"c": 2.5e3}}'
    cuts = (sorted(rng.sample(range(len(sound)), 2)) for _ in range(2000))
    texts = [
        sound[:start] + rng.choice(['"', "\\", ",", "]", "}", "", "u"]) + sound[end:] for start, end in cuts
    ]
    accepted = [pair for pair in zip(texts, convert(check, texts), strict=True) if pair[1] != "bad"]
    assert len(accepted) > 20
    assert all(json.loads(text) == json.loads(converted) for text, converted in accepted)
