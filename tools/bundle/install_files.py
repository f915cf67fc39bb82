"""The files that the installer writes: the program, its commands and the configuration."""

import compileall
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

_COMMANDS = {"llmuxd": "llmuxd.daemon.main", "llmuxctl": "llmuxd.tools.ctl.main"}
# It checks the CPU on every start, because an image may be flashed to another board.
_LAUNCHER = """\
#!{python} -I
import os
import sys

sys.path.insert(0, {packages!r})
os.environ["PYTHONPATH"] = sys.path[0]  # for the processes that `llmuxctl doctor` starts
from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.targets import check_cpu

try:
    check_cpu({target!r})
except BundleError as error:
    sys.exit(f"{command}: {{error}}")
from {module} import main

sys.exit(main())
"""


def write_file(path: Path, text: str, mode: int = 0o644) -> None:
    """A power cut leaves the old file or the new one. A file that exists keeps its mode and owner."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.new")
    with staged.open("w", encoding="utf-8", errors="surrogateescape") as file:
        if path.exists():
            old = path.stat()
            os.fchown(file.fileno(), old.st_uid, old.st_gid)
            mode = old.st_mode
        os.fchmod(file.fileno(), mode)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    staged.replace(path)


def with_settings(config: str, settings: Mapping[str, str]) -> str:
    """Sets each key where it stands, or else where its example does. Comments and other keys stay."""
    lines = config.splitlines()
    for key, value in settings.items():
        name = key.replace("_", "[_-]")
        places = [
            number
            for pattern in (rf"\s*{name}\s*[=:]", rf"#{name} =")
            for number, line in enumerate(lines)
            if re.match(pattern, line, re.IGNORECASE)
        ]
        place = places[0] if places else len(lines)
        lines[place : place + 1] = [f"{key} = {value}"]
    return "\n".join(lines) + "\n"


class Program:
    """The installed copy of a bundle. It has its own directory, so other files in the prefix are safe."""

    def __init__(self, prefix: Path, root: Path) -> None:
        self.directory = prefix / "bundle"
        self._staged = prefix / "bundle.new"
        self._replaced = prefix / "bundle.old"
        self._bin = root / "usr/bin"
        # So that the board's own Python apps can `import llmuxd`.
        self._path_file = root / Path(sysconfig.get_path("purelib")).relative_to("/") / "llmuxd.pth"

    @classmethod
    def installed(cls, root: Path) -> Program | None:
        command = root / "usr/bin/llmuxd"
        if command.is_symlink() and command.readlink().match("bundle/bin/llmuxd"):
            return cls(command.readlink().parents[2], root)
        return None

    def stage(self, bundle: Path, target: str) -> None:
        """Does the slow part, and the part that can run out of space, while an older version still serves."""
        shutil.rmtree(self._staged, ignore_errors=True)
        try:
            shutil.copytree(bundle, self._staged, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
            # The service cannot write here, and compiling at each start would cost it time and memory.
            compileall.compile_dir(self._staged / "packages", ddir=self.directory / "packages", quiet=2)
            for command, module in _COMMANDS.items():
                packages = str(self.directory / "packages")
                launcher = _LAUNCHER.format(
                    python=sys.executable, packages=packages, target=target, command=command, module=module
                )
                write_file(self._staged / "bin" / command, launcher, 0o755)
        except OSError:
            shutil.rmtree(self._staged, ignore_errors=True)
            raise
        # Unpacked under a strict umask, the files would be closed to the service's user.
        for path in (self._staged, *self._staged.rglob("*")):
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
        os.sync()

    def switch_to_staged(self) -> None:
        shutil.rmtree(self._replaced, ignore_errors=True)
        if self.directory.exists():
            self.directory.rename(self._replaced)
        self._staged.rename(self.directory)
        shutil.rmtree(self._replaced, ignore_errors=True)
        self._bin.mkdir(parents=True, exist_ok=True)
        for command in _COMMANDS:
            (self._bin / command).unlink(missing_ok=True)
            (self._bin / command).symlink_to(self.directory / "bin" / command)
        write_file(self._path_file, f"{self.directory / 'packages'}\n")

    def remove(self) -> None:
        for path in (self._path_file, *(self._bin / command for command in _COMMANDS)):
            path.unlink(missing_ok=True)
        shutil.rmtree(self.directory, ignore_errors=True)
        if self.directory.parent.is_dir() and not any(self.directory.parent.iterdir()):
            self.directory.parent.rmdir()
