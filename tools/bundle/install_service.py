"""Registers the daemon with the board's init system."""

import re
import shlex
from pathlib import Path

from llmuxd.daemon.config import Config
from llmuxd.tools.bundle.errors import run
from llmuxd.tools.bundle.install_files import write_file

USER = "llmuxd"
DEFAULT_STATE_DIR = Path("/var/lib/llmuxd")
_SYSTEM_IDS = range(999, 99, -1)


class Systemd:
    logs_command = "journalctl -u llmuxd"
    _UNITS = ("llmuxd.socket", "llmuxd.service")

    def __init__(self, root: Path) -> None:
        self._units = root / "etc/systemd/system"
        self._drop_ins = self._units / "llmuxd.service.d"
        self._sysusers = root / "etc/sysusers.d/llmuxd.conf"

    def add_user(self, templates: Path) -> None:
        write_file(self._sysusers, (templates / "llmuxd.sysusers").read_text())
        run("systemd-sysusers", self._sysusers)

    def write_files(self, templates: Path, program: Path, config: Config) -> None:
        for unit in self._UNITS:
            write_file(self._units / unit, (templates / unit).read_text())

        state_dir = config.state_dir or DEFAULT_STATE_DIR
        needed = " ".join(map(_quoted, filter(None, (program, state_dir, config.model, config.model_dir))))
        paths = f"[Unit]\nRequiresMountsFor={needed}\n\n[Service]\nReadWritePaths={_quoted(state_dir)}\n"
        write_file(self._drop_ins / "paths.conf", f"# install.sh writes this from /etc/llmuxd.conf.\n{paths}")

        if config.serial:
            # An adapter may be plugged in later or change its number, so its whole class is allowed.
            adapter = re.fullmatch(r"(ttyUSB|ttyACM)\d+", config.serial.resolve().name)
            allowed = f"char-{adapter[1]}" if adapter else str(config.serial)
            template = (templates / "serial.conf").read_text()
            write_file(self._drop_ins / "serial.conf", template.replace("/dev/ttyAMA1", allowed))
        else:
            (self._drop_ins / "serial.conf").unlink(missing_ok=True)

    def enable(self) -> None:
        run("systemctl", "daemon-reload")
        run("systemctl", "enable", *self._UNITS)

    def start(self) -> None:
        run("systemctl", "start", *self._UNITS)

    def stop(self) -> None:
        # The socket too, or a client could start the daemon on half-replaced files.
        if (self._units / "llmuxd.service").exists():
            run("systemctl", "stop", *self._UNITS)

    def remove(self) -> None:
        if (self._units / "llmuxd.service").exists():
            run("systemctl", "disable", *self._UNITS)
        ours = [self._sysusers, self._drop_ins / "paths.conf", self._drop_ins / "serial.conf"]
        for path in (*ours, *(self._units / unit for unit in self._UNITS)):
            path.unlink(missing_ok=True)
        if self._drop_ins.is_dir() and not any(self._drop_ins.iterdir()):
            self._drop_ins.rmdir()
        run("systemctl", "daemon-reload")


def _quoted(path: Path) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", str(path)).replace("%", "%%") + '"'


class BusyBox:
    logs_command = "logread | grep llmuxd"

    def __init__(self, root: Path) -> None:
        self._script = root / "etc/init.d/S90llmuxd"
        self._passwd = root / "etc/passwd"
        self._group = root / "etc/group"

    def add_user(self, templates: Path) -> None:
        """By hand, since many BusyBox builds leave adduser out."""
        users, groups = _read_table(self._passwd), _read_table(self._group)
        taken = {row[2] for row in (*users.values(), *groups.values())}
        free_id = next(str(number) for number in _SYSTEM_IDS if str(number) not in taken)
        if USER not in groups:
            groups[USER] = [USER, "x", free_id, ""]
            _append_row(self._group, groups[USER])
        if USER not in users:
            gid = groups[USER][2]
            _append_row(
                self._passwd,
                [USER, "!", free_id, gid, "Shared local LLM", str(DEFAULT_STATE_DIR), "/bin/false"],
            )

    def write_files(self, templates: Path, program: Path, config: Config) -> None:
        script = (templates / self._script.name).read_text()
        state_dir = shlex.quote(str(config.state_dir or DEFAULT_STATE_DIR))
        write_file(self._script, script.replace(f"={DEFAULT_STATE_DIR}\n", f"={state_dir}\n"), 0o755)

    def enable(self) -> None:
        """rcS runs every S* script."""

    def start(self) -> None:
        run(self._script, "start")

    def stop(self) -> None:
        if self._script.exists():
            run(self._script, "stop")

    def remove(self) -> None:
        self._script.unlink(missing_ok=True)


def _read_table(path: Path) -> dict[str, list[str]]:
    rows = (line.split(":") for line in path.read_text(errors="surrogateescape").splitlines())
    return {row[0]: row for row in rows if len(row) > 2}


def _append_row(path: Path, row: list[str]) -> None:
    lines = path.read_text(errors="surrogateescape").splitlines()
    write_file(path, "\n".join([*lines, ":".join(row)]) + "\n")


def running_init(root: Path) -> Systemd | BusyBox:
    return Systemd(root) if (root / "run/systemd/system").is_dir() else BusyBox(root)
