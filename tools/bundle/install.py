"""Installs, upgrades or removes llmuxd on the board. An upgrade keeps the configuration and the sessions."""

import argparse
import configparser
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmuxd.board.kernel_files import ROOT
from llmuxd.board.memory import default_budget
from llmuxd.protocol.limits import MIB
from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.install_files import Program, read_settings, with_settings, write_file
from llmuxd.tools.bundle.install_service import DEFAULT_STATE_DIR, USER, running_init
from llmuxd.tools.bundle.targets import check_cpu

_CONFIG = ROOT / "etc/llmuxd.conf"
_DEFAULT_PREFIX = ROOT / "opt/llmuxd"
_SETTINGS = ("model", "memory", "state_dir", "serial")
# The sandbox hides the first three from the service, and a reboot empties the others.
_UNFIT_DIRECTORIES = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def main(bundle: str, words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="install.sh", description=__doc__)
    parser.add_argument(
        "--model", metavar="FILE", type=os.path.abspath, help="the GGUF file to serve, in place"
    )
    parser.add_argument(
        "--memory", metavar="SIZE", help="the budget, such as 400M (default: from what is free now)"
    )
    parser.add_argument(
        "--state-dir", metavar="DIR", type=os.path.abspath, help=f"default: {DEFAULT_STATE_DIR}"
    )
    parser.add_argument("--serial", metavar="DEVICE", type=os.path.abspath, help="a UART for the console")
    parser.add_argument("--prefix", metavar="DIR", type=os.path.abspath, help=f"default: {_DEFAULT_PREFIX}")
    parser.add_argument(
        "--uninstall", action="store_true", help="keeps the configuration, sessions and model"
    )
    arguments = parser.parse_args(words)
    settings = {key: value for key in _SETTINGS if (value := getattr(arguments, key))}
    os.umask(0o022)
    try:
        if arguments.uninstall:
            _uninstall()
        else:
            _install(Path(bundle), arguments.prefix and Path(arguments.prefix), settings)
    except (BundleError, OSError, configparser.Error) as error:
        print(f"install.sh: {error}", file=sys.stderr)
        return 1
    return 0


def _install(bundle: Path, prefix: Path | None, given: Mapping[str, str]) -> None:
    target = (bundle / "target.txt").read_text().strip()
    check_cpu(target)
    _check_native_code_loads(bundle)
    _require_root()

    previous = Program.installed(ROOT)
    program = Program(prefix, ROOT) if prefix else previous or Program(_DEFAULT_PREFIX, ROOT)
    config = _read_config(_CONFIG if _CONFIG.exists() else bundle / "service/llmuxd.conf")
    settings = read_settings(config) | dict(given)
    init = running_init(ROOT)
    init.add_user(bundle / "service")
    _check_paths(program, settings)

    print(f"Installing into {program.directory}", flush=True)
    program.stage(bundle, target)
    init.stop()
    # Measured now that no daemon runs, and written down so that the order of start-up cannot change it.
    settings.setdefault("memory", f"{default_budget() // MIB}M")
    changes = {key: value for key, value in settings.items() if read_settings(config).get(key) != value}
    if changes or not _CONFIG.exists():
        write_file(_CONFIG, with_settings(config, changes))
    _make_state_directory(Path(settings.get("state_dir", DEFAULT_STATE_DIR)))
    if previous and previous.directory != program.directory:
        # This may be the bundle that we run from, so from here on only the new copy is read.
        previous.remove()
    program.switch_to_staged()
    init.write_files(program.directory / "service", program.directory, settings)
    init.enable()
    os.sync()

    print(f"{_CONFIG} has memory = {settings['memory']}")
    if "model" not in settings:
        print(f"To start serving, copy a model here and run: {program.directory}/install.sh --model FILE")
        return
    try:
        init.start()
    except BundleError as error:
        raise BundleError(
            f"llmuxd is installed but did not start; see: {init.logs_command}\n{error}"
        ) from None
    print(f"Started. Try: llmuxctl wait && llmuxctl ask Hello. Logs: {init.logs_command}")
    print(f"Users other than root must be in the group {USER}.")


def _uninstall() -> None:
    _require_root()
    program = Program.installed(ROOT)
    if not program:
        raise BundleError("no bundle is installed")
    init = running_init(ROOT)
    init.stop()
    init.remove()
    program.remove()
    print(f"Removed llmuxd. Kept: {_CONFIG}, the state directory, the model and the user {USER}.")


def _require_root() -> None:
    if os.geteuid() != 0:
        raise BundleError("run this as root")


def _read_config(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="surrogateescape")


def _check_native_code_loads(bundle: Path) -> None:
    """In another process, since a library built for another C library may crash instead of failing."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); import psutil, llama_cpp.llama_cpp"
    command = [sys.executable, "-I", "-B", "-c", script, str(bundle / "packages")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise BundleError(
            f"the bundle's libraries do not load here: {cause}\n"
            "If this board has another C library or float ABI, build the bundle with its SDK's toolchain."
        )


def _check_paths(program: Program, settings: Mapping[str, str]) -> None:
    paths = {"prefix": str(program.directory)} | {
        key: settings.get(key, "") for key in ("model", "state_dir")
    }
    for role, path in paths.items():
        for directory in _UNFIT_DIRECTORIES:
            if path and Path(path).resolve().is_relative_to(directory):
                raise BundleError(f"the service cannot use {role} {path}: choose a place outside {directory}")
    if model := settings.get("model"):
        if not Path(model).is_file():
            raise BundleError(f"the model {model} is not a file")
        account = pwd.getpwnam(USER)
        probe = [sys.executable, "-I", "-S", "-c", "import sys; open(sys.argv[1])", model]
        groups = os.getgrouplist(USER, account.pw_gid)
        opened = subprocess.run(
            probe, user=account.pw_uid, group=account.pw_gid, extra_groups=groups, stderr=subprocess.DEVNULL
        )
        if opened.returncode:
            raise BundleError(
                f"the user {USER} cannot read the model {model}: check its mode and its directories'"
            )
    state = Path(settings.get("state_dir", DEFAULT_STATE_DIR))
    # The directory is about to be closed to everyone else, which would break whatever else lives in it.
    if state.is_dir() and state.owner() != USER and str(state) != DEFAULT_STATE_DIR and any(state.iterdir()):
        raise BundleError(f"state_dir {state} holds other files: name a directory for llmuxd alone")


def _make_state_directory(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    shutil.chown(path, USER, USER)
    path.chmod(0o700)
