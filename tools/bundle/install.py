"""Installs, upgrades or removes llmuxd on the board. An upgrade keeps the configuration and the sessions."""

import argparse
import os
import pwd
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmuxd.board.kernel_files import ROOT
from llmuxd.board.memory import default_budget
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config, load_config
from llmuxd.protocol.limits import MIB
from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.install_files import Program, with_settings, write_file
from llmuxd.tools.bundle.install_service import DEFAULT_STATE_DIR, USER, running_init
from llmuxd.tools.bundle.targets import check_cpu

_CONFIG = ROOT / "etc/llmuxd.conf"
_DEFAULT_PREFIX = ROOT / "opt/llmuxd"
_SETTINGS = ("model", "model_dir", "memory", "state_dir", "serial")
# The sandbox hides the first three from the service, and a reboot empties the others.
_UNFIT_DIRECTORIES = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def main(bundle: str, words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="install.sh", description=__doc__)
    parser.add_argument(
        "--model", metavar="FILE", type=os.path.abspath, help="the default model, a GGUF file, used in place"
    )
    parser.add_argument(
        "--model-dir",
        metavar="DIR",
        type=os.path.abspath,
        help="where the other models that apps may use are",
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
    except (BundleError, OSError, StartupError) as error:
        print(f"install.sh: {error}", file=sys.stderr)
        return 1
    return 0


def _install(bundle: Path, prefix: Path | None, given: Mapping[str, str]) -> None:
    target = (bundle / "target.txt").read_text().strip()
    check_cpu(target)
    _check_daemon_loads(bundle)
    _require_root()

    previous = Program.installed(ROOT)
    program = Program(prefix, ROOT) if prefix else previous or Program(_DEFAULT_PREFIX, ROOT)
    source = _CONFIG if _CONFIG.exists() else bundle / "service/llmuxd.conf"
    flags = (f"--{key.replace('_', '-')}={value}" for key, value in given.items())
    config = load_config([f"--config={source}", *flags])
    init = running_init(ROOT)
    init.add_user(bundle / "service")
    _check_paths(program, config)

    print(f"Installing into {program.directory}", flush=True)
    program.stage(bundle, target)
    init.stop()
    changes = dict(given)
    if config.memory is None:
        # Measured now that no daemon runs, and written down so that the order of start-up cannot change it.
        changes["memory"] = f"{default_budget() // MIB}M"
    if changes:
        write_file(_CONFIG, with_settings(source.read_text("utf-8-sig"), changes))
        print(f"Set in {_CONFIG}:", *(f"{key} = {value}" for key, value in changes.items()), sep="\n  ")
    _make_state_directory(config.state_dir or DEFAULT_STATE_DIR)
    if previous and previous.directory != program.directory:
        # This may be the bundle that we run from, so from here on only the new copy is read.
        previous.remove()
    program.switch_to_staged()
    init.write_files(program.directory / "service", program.directory, config)
    init.enable()
    os.sync()

    if not config.model:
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


def _check_daemon_loads(bundle: Path) -> None:
    """In another process, since a library built for another C library may crash instead of failing."""
    script = "import sys; sys.path.insert(0, sys.argv[1]); import psutil, llmuxd.daemon.service"
    command = [sys.executable, "-I", "-B", "-c", script, str(bundle / "packages")]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2] or f"status {result.returncode}"
        raise BundleError(
            f"the daemon does not load here: {cause}\n"
            "If this board has another C library or float ABI, build the bundle with its SDK's toolchain."
        )


def _check_paths(program: Program, config: Config) -> None:
    state = config.state_dir or DEFAULT_STATE_DIR
    for path in filter(None, (program.directory, config.model, config.model_dir, state)):
        for directory in _UNFIT_DIRECTORIES:
            if path.resolve().is_relative_to(directory):
                raise BundleError(f"the service cannot use {path}: choose a place outside {directory}")
    # It is about to be closed to everyone else, which would break whatever else lives in it.
    if state != DEFAULT_STATE_DIR and state.is_dir() and not _is_ours_or_empty(state):
        raise BundleError(f"state_dir {state} holds other files: name a directory for llmuxd alone")
    if config.model and not config.model.is_file():
        raise BundleError(f"the model {config.model} is not a file")
    if config.model and not _service_can_read(config.model):
        raise BundleError(f"the user {USER} cannot read the model {config.model}, or enter its directory")
    if config.model_dir and not config.model_dir.is_dir():
        raise BundleError(f"model_dir {config.model_dir} is not a directory")
    if config.model_dir and not _service_can_read(config.model_dir):
        raise BundleError(f"the user {USER} cannot read model_dir {config.model_dir}")


def _is_ours_or_empty(directory: Path) -> bool:
    return directory.stat().st_uid == pwd.getpwnam(USER).pw_uid or not any(directory.iterdir())


def _service_can_read(path: Path) -> bool:
    account = pwd.getpwnam(USER)
    probe = subprocess.run(
        [sys.executable, "-I", "-S", "-c", "import os, sys; os.open(sys.argv[1], os.O_RDONLY)", str(path)],
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=os.getgrouplist(USER, account.pw_gid),
        stderr=subprocess.DEVNULL,
    )
    return probe.returncode == 0


def _make_state_directory(path: Path) -> None:
    path.mkdir(parents=True, exist_ok=True)
    shutil.chown(path, USER, USER)
    path.chmod(0o700)
