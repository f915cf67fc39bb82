from dataclasses import fields, replace
from pathlib import Path

import pytest

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config, load_config, state_directory
from llmuxd.protocol.limits import KIB, MIB, Limits

CLEAN = """\
[llmuxd]
model = /models/my model.gguf
memory = 320M
cpus = 0,2-3
serial_control = yes
sessions = 9
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *flags):
        path = tmp_path / "llmuxd.conf"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(["--config", str(path), *flags])

    return load


def test_with_no_options_everything_has_its_default():
    assert load_config([]) == Config()


def test_a_file_sets_options_and_limits(load):
    assert replace(load(CLEAN), given=frozenset()) == Config(
        model=Path("/models/my model.gguf"),
        memory=320 * MIB,
        cpus=frozenset({0, 2, 3}),
        serial_control=True,
        limits=Limits(sessions=9),
    )


def test_a_flag_wins(load):
    config = load(CLEAN, "--memory", "1.5G", "--serial-control=no", "--history-bytes", "64k")
    assert (config.memory, config.serial_control) == (1536 * MIB, False)
    assert config.limits == Limits(sessions=9, history_bytes=64 * KIB)


def test_every_limit_is_a_key(load):
    doubled = {limit.name: 2 * limit.default for limit in fields(Limits)}
    assert load("".join(f"{key} = {value}\n" for key, value in doubled.items())).limits == Limits(**doubled)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.removeprefix("[llmuxd]\n"),
        CLEAN.replace("[llmuxd]", "# mine\n\n[LLMUXD]  ; all of it").rstrip(),
        CLEAN.replace("\nm", "\n\t m").replace(" = ", "="),
        CLEAN.replace("memory = 320M", "Memory: 320 MiB  # the camera needs the rest"),
        CLEAN.replace("serial_control = yes", "serial-control = TRUE").replace("0,2-3", "0, 2, 3"),
        CLEAN.replace("/models/my model.gguf", '"/models/my model.gguf"'),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, content):
    assert load(content) == load(CLEAN)


def test_a_relative_path_in_a_file_starts_at_that_file(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/app")
    config = load("model = 100%/m.gguf\nstate_dir = ~/state")
    assert (config.model, state_directory(config)) == (tmp_path / "100%/m.gguf", Path("/home/app/state"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("memroy = 320M", "unknown key 'memroy'; accepted: .*memory"),
        ("memory = 320", "memory must be a size such as 320M"),
        ("memory = 1,5G", "memory must be a size"),
        ("memory = " + "9" * 400, "memory must be a size"),
        ("threads = 0", "threads must be a whole number from 1 to 256"),
        ("threads = two", "threads must be a whole number"),
        ("cpus = 3-1", "cpus must be a list such as"),
        ("kv_type = q4", "kv_type must be one of auto, f16, q8_0"),
        ("speculate = maybe", "speculate must be yes or no"),
        ("model =", "model must be a path"),
        ("buffer_bytes = 1M", "buffer_bytes must be at least"),
        ("threads = 1\nthreads = 2", "threads is set twice"),
        ("kv_type = f16\nkv-type = f16", "kv-type is set twice"),
        ("threads = 1\nspeculate", "line 2 must be `key = value`, not 'speculate'"),
        ("[llmuxd]\n[llmuxd]", "appears twice"),
        ("threads = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_fault_names_the_file_the_key_and_what_is_accepted(load, content, message):
    with pytest.raises(StartupError, match=f"llmuxd.conf.*{message}"):
        load(content)


def test_a_bad_flag_or_a_missing_file_is_named():
    with pytest.raises(StartupError, match="--context must be a whole number"):
        load_config(["--context", "1e3"])
    with pytest.raises(StartupError, match=r"/nowhere/llmuxd\.conf: No such file"):
        load_config(["--config", "/nowhere/llmuxd.conf"])
