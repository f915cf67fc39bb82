import json
import os
import shutil
import subprocess

import pytest

from llmuxd.tools.ctl import doctor, engine_checks
from llmuxd.tools.ctl.engine_checks import check_alignment, check_cpu, compare_features
from llmuxd.tools.ctl.main import main
from llmuxd.tools.ctl.system_checks import Account, check_serial, check_socket, check_state_directory
from support.ctl import ctl
from support.terminal import Terminal

US = Account.of(os.getuid())
STRANGER = Account(54321, set())
CORTEX_A9 = frozenset({"neon", "vfpv3"})
CORTEX_A53 = frozenset({"asimd", "crc32"})
CORTEX_A55 = CORTEX_A53 | {"asimddp", "asimdhp"}


def examine(daemon, *words):
    report = ctl(daemon.socket, "doctor", "--json", *words)
    checks = {check["check"]: check for check in json.loads(report.stdout)["checks"]}
    assert all(check["fix"] for check in checks.values() if check["result"] in ("warn", "fail"))
    failed = [name for name, check in checks.items() if check["result"] == "fail"]
    assert report.returncode == int(bool(failed))
    return checks, failed


def test_a_running_daemon_is_checked_with_its_own_settings(start_daemon, tiny_model):
    with Terminal() as port:
        daemon = start_daemon(tiny_model(), serial=port.device)
        checks, failed = examine(daemon)
    assert failed == []
    assert [checks[name]["result"] for name in ("socket", "memory", "alignment", "serial")] == ["ok"] * 4
    assert str(daemon.state_dir) in checks["state"]["detail"]
    daemon.socket.chmod(0o666)
    assert f"fix: chmod 660 {daemon.socket}" in ctl(daemon.socket, "doctor").stdout


def test_with_the_daemon_down_it_says_why_one_would_not_start(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    daemon.stop()
    config = daemon.directory / "llmuxd.conf"
    checks, failed = examine(daemon, "--config", config)
    assert failed == ["daemon"]
    assert checks["alignment"]["result"] == "ok"

    checks, failed = examine(daemon, "--config", config, "--memory", "20M")
    assert failed == ["daemon", "memory"]
    assert "20" in checks["memory"]["detail"]

    config.write_text("[llmuxd]\nmemroy = 1G\n")
    checks, failed = examine(daemon, "--config", config)
    assert failed == ["config", "daemon"]
    assert "memroy" in checks["config"]["detail"]


def test_a_default_model_whose_file_has_gone_fails_once_it_is_unloaded(shelf):
    shelf.options["model"].unlink()
    checks, failed = examine(shelf)
    assert (checks["models"]["result"], failed) == ("warn", [])
    ctl(shelf.socket, "sleep")
    checks, failed = examine(shelf)
    assert (checks["models"]["detail"], failed) == ("main: its file is gone or unreadable", ["models"])


def test_a_half_copied_default_model_fails_once_it_is_unloaded(shelf):
    path = shelf.options["model"]
    path.with_name("draft").write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    path.with_name("draft").replace(path)
    checks, failed = examine(shelf)
    assert (checks["models"]["result"], failed) == ("warn", [])
    ctl(shelf.socket, "sleep")
    checks, failed = examine(shelf)
    assert "main is not a GGUF file, or is damaged" in checks["models"]["detail"] and failed == ["models"]
    assert "unusable" in ctl(shelf.socket, "models").stdout


def test_a_stopped_service_is_checked_with_its_own_store(tiny_model, tmp_path, monkeypatch, capsys):
    def memory_check():
        main(["doctor", "--json", "--socket", "absent"])
        checks = json.loads(capsys.readouterr().out)["checks"]
        return next(check["result"] for check in checks if check["check"] == "memory")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(doctor, "SERVICE_CONFIG", tmp_path / "llmuxd.conf")
    monkeypatch.setattr(doctor, "SERVICE_MODELS", tmp_path / "service")
    monkeypatch.setenv("LLMUXD_MODELS", str(tmp_path / "home"))
    doctor.SERVICE_CONFIG.write_text("[llmuxd]\nthreads = 1\n")
    (tmp_path / "home").mkdir()
    (tmp_path / "home/default").symlink_to(tiny_model())
    assert memory_check() == "fail"
    (tmp_path / "home").rename(doctor.SERVICE_MODELS)
    assert memory_check() == "ok"


@pytest.mark.parametrize(
    ("built", "cpu", "result", "named"),
    [
        ("NEON OPENMP", CORTEX_A9, "ok", "NEON"),
        ("NEON ARM_FMA", CORTEX_A9, "fail", "ARM_FMA"),
        ("NEON ARM_FMA", CORTEX_A53, "ok", "NEON"),
        ("NEON ARM_FMA DOTPROD FP16_VA", CORTEX_A53, "fail", "DOTPROD"),
        ("NEON ARM_FMA", CORTEX_A55, "warn", "DOTPROD"),
        ("SSE3", frozenset({"pni", "avx2"}), "warn", "AVX2"),
    ],
)
def test_the_build_is_compared_with_the_cpu(built, cpu, result, named):
    finding = compare_features(set(built.split()), cpu)
    assert finding.result == result
    assert named in finding.detail


def test_it_survives_an_engine_that_dies_of_an_illegal_instruction(monkeypatch):
    monkeypatch.setattr(engine_checks, "_PRINT_FEATURES", "import signal; signal.raise_signal(signal.SIGILL)")
    finding = check_cpu(CORTEX_A9)
    assert (finding.result, "Illegal instruction" in finding.detail) == ("fail", True)


def test_alignment_must_suit_vector_loads():
    assert [check_alignment(alignment).result for alignment in (8, 16, 64)] == ["fail", "ok", "ok"]


def test_faults_of_the_socket_and_the_state_directory(tmp_path):
    (tmp_path / "file").touch()
    assert check_socket(tmp_path / "file").result == "fail"
    assert "not a directory" in check_state_directory(tmp_path / "file/state", US).detail
    state = tmp_path / "my state"
    assert "will be made" in check_state_directory(state, US).detail
    state.mkdir(0o700)
    assert f"chown -R 54321 '{state}'" in check_state_directory(state, STRANGER).fix
    state.chmod(0o755)
    assert check_state_directory(state, US).fix == f"chmod 700 '{state}'"


def test_a_running_getty_is_found(tmp_path):
    getty = tmp_path / "agetty"
    getty.symlink_to(shutil.which("sh"))
    with Terminal() as port:
        (tmp_path / "by-id").symlink_to(port.device)
        words = [getty, "-s", port.device.removeprefix("/dev/")]
        with subprocess.Popen(words, stdin=subprocess.PIPE) as process:
            finding = check_serial(str(tmp_path / "by-id"), US)
        assert (finding.result, f"pid {process.pid}" in finding.detail) == ("fail", True)
        assert "systemctl mask" in finding.fix
        assert check_serial(port.device, US).result == "ok"


@pytest.mark.parametrize(
    ("file", "content", "result"),
    [
        ("etc/inittab", "::respawn:/sbin/getty -L {} 115200 vt100", "fail"),
        ("etc/inittab", "{}::askfirst:-/bin/sh", "fail"),
        ("etc/inittab", "#{}::respawn:/sbin/getty", "ok"),
        ("etc/inittab", "{}0::respawn:/sbin/getty", "ok"),
        ("sys/class/tty/console/active", "tty0 {}", "warn"),
    ],
)
def test_a_getty_that_is_only_configured_is_found(tmp_path, file, content, result):
    with Terminal() as port:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(content.format(port.device.removeprefix("/dev/")))
        assert check_serial(port.device, US, tmp_path).result == result
