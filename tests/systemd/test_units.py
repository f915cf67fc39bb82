import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmuxd.daemon.config import Config
from llmuxd.tools.bundle.install_service import Systemd
from support.programs import require_program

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
