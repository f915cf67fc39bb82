"""What can be checked of a bundle without an ARM toolchain. tests/emulated builds and installs real ones."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmuxd.daemon.config import load_config
from llmuxd.protocol.limits import MIB
from llmuxd.tools.bundle import targets
from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.install_files import Program, with_settings, write_file
from llmuxd.tools.bundle.install_service import BusyBox
from llmuxd.tools.bundle.pack import lay_out_portable_part
from llmuxd.tools.bundle.targets import TARGETS, check_cpu
from llmuxd.tools.bundle.toolchain import Toolchain


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    tree = tmp_path_factory.mktemp("bundle")
    lay_out_portable_part(tree, TARGETS["cortex-a9"])
    return tree


def sdk(directory, triplet):
    for tool in ("gcc", "g++", "strip"):
        write_file(directory / f"vendor-{tool}", f"#!/bin/sh\necho {triplet}\n", 0o755)
    return f"{directory}/vendor"


def install_sh(bundle, **environment):
    # --help, so that a check that wrongly passes installs nothing on this machine.
    command = [bundle / "install.sh", "--help"]
    environment = os.environ | {"PYTHON": sys.executable} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("ending", ["", "-", "-gcc"])
def test_a_vendor_toolchain_is_found_however_its_prefix_is_written(tmp_path, ending):
    toolchain = Toolchain.find(sdk(tmp_path, "aarch64-linux-musl") + ending, TARGETS["cortex-a55"])
    assert toolchain.cxx == tmp_path / "vendor-g++"


def test_a_missing_or_mismatched_toolchain_is_named(tmp_path, monkeypatch):
    target = TARGETS["cortex-a9"]
    with pytest.raises(BundleError, match="builds for aarch64-linux-musl, but cortex-a9 needs a 32-bit"):
        Toolchain.find(sdk(tmp_path, "aarch64-linux-musl"), target)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BundleError, match=r"apt-get install g\+\+-arm-linux-gnueabihf$"):
        Toolchain.find(target.default_toolchain, target)


def test_a_cpu_that_is_no_arm_is_refused(monkeypatch):
    monkeypatch.setattr(targets, "cpu_features", lambda: frozenset({"avx2"}))
    with pytest.raises(BundleError, match="is no ARM with NEON"):
        check_cpu("cortex-a53")


def test_the_portable_part_has_no_native_code_and_needs_nothing_installed(bundle):
    assert not list(bundle.rglob("*.so"))
    script = (
        "import sys; sys.path[:0] = sys.argv[1:]; import jinja2, msgpack, serial; from llmuxd import Client"
    )
    subprocess.run([sys.executable, "-I", "-S", "-B", "-c", script, bundle / "packages"], check=True)
    assert "--uninstall" in install_sh(bundle).stdout


def test_the_installer_names_what_the_boards_python_lacks(bundle, tmp_path):
    assert {"ctypes", "sqlite3"} <= set((bundle / "python-modules.txt").read_text().split())
    shutil.copy(bundle / "install.sh", tmp_path)
    (tmp_path / "python-modules.txt").write_text("ctypes\nleft_out\nsqlite3\nalso.left_out\n")
    result = install_sh(tmp_path)
    assert result.returncode == 1 and "this Python lacks left_out, also.left_out;" in result.stderr
    assert "python9 was not found" in install_sh(tmp_path, PYTHON="python9").stderr


def as_the_daemon_reads(text, directory):
    write_file(directory / "llmuxd.conf", text)
    return load_config(["--config", str(directory / "llmuxd.conf")])


def test_settings_replace_their_examples(bundle, tmp_path):
    example = (bundle / "service/llmuxd.conf").read_text()
    text = with_settings(example, {"memory": "401M", "serial": "/dev/ttyS0", "model": "/mnt/100% \\1.gguf"})
    config = as_the_daemon_reads(text, tmp_path)
    assert config.given == {"memory", "serial", "model"}
    assert (config.memory, config.model) == (401 * MIB, Path("/mnt/100% \\1.gguf"))
    assert len(text.splitlines()) == len(example.splitlines())


def test_every_example_is_a_valid_setting(bundle, tmp_path):
    example = (bundle / "service/llmuxd.conf").read_text()
    uncommented, count = re.subn(r"^#(?=\w+ =)", "", example, flags=re.MULTILINE)
    assert len(as_the_daemon_reads(uncommented, tmp_path).given) == count > 0


def test_settings_replace_keys_however_they_were_written_and_keep_the_rest(tmp_path):
    old = "[llmuxd]\r\n#memory = 1M\r\n# mine\r\n  Memory: 300M\r\nstate-dir=/a\r\nthreads = 1"
    text = with_settings(old, {"memory": "200M", "state_dir": "/b", "serial": "/dev/ttyS0"})
    config = as_the_daemon_reads(text, tmp_path)
    assert (config.memory, config.state_dir, config.threads) == (200 * MIB, Path("/b"), 1)
    assert config.serial == Path("/dev/ttyS0") and "# mine" in text


def test_a_rewritten_file_keeps_its_mode_and_the_link_to_it(tmp_path):
    write_file(tmp_path / "real", "old", 0o640)
    (tmp_path / "link").symlink_to("real")
    write_file(tmp_path / "link", "new")
    assert (tmp_path / "real").read_text() == "new" and (tmp_path / "real").stat().st_mode & 0o777 == 0o640


def test_upgrading_and_removing_leave_the_users_files_in_the_prefix(tmp_path):
    prefix = tmp_path / "data"
    write_file(prefix / "model.gguf", "weights")
    for version in ("old", "new"):
        write_file(tmp_path / version / f"packages/{version}.py", "", 0o600)
        program = Program.installed(tmp_path) or Program(prefix, tmp_path)
        program.stage(tmp_path / version, "cortex-a9")
        program.switch_to_staged()
    (module,) = prefix.rglob("*.py")
    assert module.name == "new.py" and module.stat().st_mode & 0o777 == 0o644
    assert (tmp_path / "usr/bin/llmuxctl").is_file()

    program.remove()
    assert list(prefix.iterdir()) == [prefix / "model.gguf"]
    assert Program.installed(tmp_path) is None and not list(tmp_path.rglob("llmuxd.pth"))


def test_a_copy_that_fails_leaves_the_installed_version(tmp_path):
    program = Program(tmp_path / "opt", tmp_path)
    write_file(tmp_path / "good/packages/good.py", "")
    program.stage(tmp_path / "good", "cortex-a9")
    program.switch_to_staged()
    os.mkfifo(tmp_path / "good/uncopyable")
    with pytest.raises(OSError, match="uncopyable"):
        program.stage(tmp_path / "good", "cortex-a9")
    assert list((tmp_path / "opt").iterdir()) == [program.directory]
    assert (program.directory / "packages/good.py").exists()


def test_the_busybox_user_is_added_once_with_a_free_id(tmp_path):
    write_file(tmp_path / "etc/passwd", "root:x:0:0::/root:/bin/sh\n\nvideo:x:999:5::/:/bin/false")
    write_file(tmp_path / "etc/group", "root:x:0:\naudio:x:998:\n")
    for _ in range(2):
        BusyBox(tmp_path).add_user(Path())
    assert (tmp_path / "etc/passwd").read_text().splitlines()[2:] == [
        "video:x:999:5::/:/bin/false",
        "llmuxd:!:997:997:Shared local LLM:/var/lib/llmuxd:/bin/false",
    ]
    assert (tmp_path / "etc/group").read_text() == "root:x:0:\naudio:x:998:\nllmuxd:x:997:\n"
