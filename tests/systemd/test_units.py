import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from llmuxd.daemon.config import Config
from llmuxd.tools.bundle.install_service import Systemd
from support.daemon import wait_until
from support.programs import require_program
from support.shelf import ALIAS, BRIEFLY

TEMPLATES = Path(__file__).parents[2] / "systemd"
SETTINGS = {
    "plain": Config(),
    "serial": Config(serial=Path("/dev/ttyPS1")),
    "adapter": Config(serial=Path("/dev/ttyUSB0")),
    "odd paths": Config(model=Path("/mnt/SD card/100%.gguf"), state_dir=Path("/mnt/SD card/llmuxd")),
}


@pytest.fixture(params=SETTINGS)
def service(request, tmp_path):
    """The service as the installer writes it, but running this environment's daemon."""
    Systemd(tmp_path).write_files(TEMPLATES, Path("/opt/llmuxd/bundle"), SETTINGS[request.param])
    path = tmp_path / "etc/systemd/system/llmuxd.service"
    daemon = Path(sys.executable).with_name("llmuxd")
    path.write_text(path.read_text().replace("ExecStart=llmuxd", f'ExecStart="{daemon}"'))
    return path


def analyze(*arguments):
    command = [require_program("systemd-analyze", "systemd"), *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_systemd_has_no_complaint(service):
    result = analyze("verify", service, service.with_suffix(".socket"))
    # It exits with 0 even after an unknown setting.
    assert (result.returncode, result.stderr) == (0, "")


def test_exposure_is_at_most_one_and_a_half(service):
    result = analyze("security", "--offline=true", "--threshold=15", service)
    assert result.returncode == 0, result.stdout + result.stderr


def system_calls(names):
    """With each group, such as @system-service, replaced by its members."""
    groups = [name for name in names if name.startswith("@")]
    listing = analyze("syscall-filter", *groups).stdout if groups else ""
    members = re.findall(r"^ +([@\w-]+)$", listing, re.MULTILINE)
    return set(names) - set(groups) | (system_calls(members) if members else set())


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_the_filter_allows_the_calls_of_loading_lending_and_sleeping(shelf, tmp_path):
    """A refused call only fails, so the daemon would go on with a wrong figure."""
    allowed = set()
    unit = (TEMPLATES / "llmuxd.service").read_text()
    for is_denial, names in re.findall(r"^SystemCallFilter=(~?)(.*)", unit, re.MULTILINE):
        calls = system_calls(names.split())
        allowed = allowed - calls if is_denial else allowed | calls
    trace = ["strace", "-fo", tmp_path / "trace", "-p", str(shelf.process.pid)]
    with subprocess.Popen(trace, stderr=subprocess.PIPE, text=True) as tracer, shelf.client() as client:
        try:
            if "attached" not in (first_words := tracer.stderr.readline()):
                pytest.skip(first_words)
            session = client.open(name="kept", model=ALIAS)
            session.chat("hello", **BRIEFLY)
            wait_until(lambda: time.sleep(0.5) or client.status()["memory"]["reclaimable_bytes"])
            client.sleep()
            session.chat("again", **BRIEFLY)
        finally:
            tracer.terminate()
    made = set(re.findall(r"^\d+ +(\w+)\(", (tmp_path / "trace").read_text(), re.MULTILINE))
    # SQLite calls fchown only as root.
    assert ("mincore" in made, made - allowed - {"fchown"}) == (True, set())


def test_the_serial_drop_in_opens_only_the_named_port_and_leaves_with_it(tmp_path):
    drop_in = tmp_path / "etc/systemd/system/llmuxd.service.d/serial.conf"
    for settings, allowed in (("serial", "/dev/ttyPS1"), ("adapter", "char-ttyUSB")):
        Systemd(tmp_path).write_files(TEMPLATES, tmp_path, SETTINGS[settings])
        assert [line for line in drop_in.read_text().splitlines() if "Allow" in line] == [
            f"DeviceAllow={allowed} rw"
        ]
    Systemd(tmp_path).write_files(TEMPLATES, tmp_path, Config())
    assert not drop_in.exists()


def test_sysusers_makes_a_user_with_its_own_group(tmp_path):
    (tmp_path / "etc").mkdir()
    entry = shutil.copy(TEMPLATES / "llmuxd.sysusers", tmp_path)
    subprocess.run([require_program("systemd-sysusers", "systemd"), f"--root={tmp_path}", entry], check=True)
    user, _, _, gid, _, home, shell = (tmp_path / "etc/passwd").read_text().strip().split(":")
    assert (user, home, Path(shell).name) == ("llmuxd", "/var/lib/llmuxd", "nologin")
    assert (tmp_path / "etc/group").read_text() == f"llmuxd:x:{gid}:\n"
