"""doctor's checks of the socket, the state directory and the serial port. They change nothing."""

import contextlib
import grp
import os
import pwd
import re
import shlex
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

import psutil

from llmuxd.board.kernel_files import ROOT, read_text
from llmuxd.daemon.observe.console.formatting import size
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.finding import Finding

LOW_DISK_BYTES = 64 * MIB


class Account(NamedTuple):
    """The user that the daemon runs as, who is often not the one that runs doctor."""

    uid: int
    groups: set[int]

    @classmethod
    def of(cls, uid: int, pid: int | None = None) -> Account:
        # What systemd's SupplementaryGroups= adds shows only in the running process.
        listed = re.search(r"^Groups:(.*)", read_text(Path(f"/proc/{pid}/status")), re.MULTILINE)
        groups = set(map(int, listed[1].split() if listed else ()))
        with contextlib.suppress(KeyError):
            user = pwd.getpwuid(uid)
            groups.update(os.getgrouplist(user.pw_name, user.pw_gid))
        return cls(uid, groups)

    def may(self, wanted: int, info: os.stat_result) -> bool:
        shift = 6 if info.st_uid == self.uid else 3 if info.st_gid in self.groups else 0
        return self.uid == 0 or info.st_mode >> shift & wanted == wanted


def check_socket(path: Path) -> Finding:
    try:
        info = path.stat()
    except FileNotFoundError:
        return Finding("skip", f"{path} does not exist; the daemon makes it")
    except OSError as error:
        fix = f"every user needs to be able to enter {path.parent} and the directories above it"
        return Finding("fail", f"cannot reach {path}: {error.strerror}", fix)
    if not stat.S_ISSOCK(info.st_mode):
        return Finding("fail", f"{path} is not a socket", "move it away, or set another `socket`")
    group = _group_name(info.st_gid)
    detail = f"{path}, mode {stat.S_IMODE(info.st_mode):04o}, {_user_name(info.st_uid)}:{group}"
    if not os.access(path, os.W_OK):
        join = f"usermod -aG {group} {_user_name(os.getuid())}, as root, and log in again"
        fix = join if info.st_mode & stat.S_IWGRP and info.st_gid else _GIVE_TO_A_GROUP.format(_quoted(path))
        return Finding("fail", f"this user may not connect: {detail}", fix)
    if info.st_mode & stat.S_IWOTH:
        return Finding("warn", f"every user may connect: {detail}", f"chmod 660 {_quoted(path)}")
    if path.parent.stat().st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
        fix = f"chmod o-w {_quoted(path.parent)}"
        return Finding("warn", f"any user could put a socket of their own in place of {path}", fix)
    return Finding("ok", detail)


# Joining the group root would be no advice.
_GIVE_TO_A_GROUP = "as root, give it to a group that this user is in: chgrp GROUP {0} && chmod 660 {0}"


def check_state_directory(path: Path, account: Account) -> Finding:
    user, quoted = _user_name(account.uid), _quoted(path)
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if not os.access(nearest, os.X_OK) and nearest != path and nearest.is_dir():
        return Finding("skip", f"this user cannot look into {nearest}; run doctor as root")
    info = nearest.stat()
    if not stat.S_ISDIR(info.st_mode):
        return Finding("fail", f"{nearest} is not a directory", "move it away, or set another `state_dir`")
    if os.statvfs(nearest).f_flag & os.ST_RDONLY:
        return Finding("fail", f"{path} is on a read-only file system", "set `state_dir` to a writable place")
    if not account.may(os.W_OK | os.X_OK, info):
        fix = f"mkdir -p -m 700 {quoted} && chown -R {user} {quoted}"
        return Finding("fail", f"{user} cannot write to {nearest}", fix)
    free = shutil.disk_usage(nearest).free
    if free < LOW_DISK_BYTES:
        fix = "free some space, or set `state_dir` to a larger file system"
        return Finding("warn", f"only {size(free)} is free for {path}", fix)
    if nearest != path:
        return Finding("ok", f"{path} will be made; {size(free)} free")
    if _is_in_memory(path):
        fix = "set `state_dir` to a place on flash"
        return Finding("warn", f"{path} is in RAM: it takes memory, and a reboot loses named sessions", fix)
    if info.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return Finding("warn", f"{path} holds conversations, and others may enter it", f"chmod 700 {quoted}")
    return Finding("ok", f"{path} is private and writable; {size(free)} free")


def check_serial(device: str | Path | None, account: Account, root: Path = ROOT) -> Finding:
    if not device:
        return Finding("skip", "the serial console is off")
    port = Path(os.path.realpath(device))
    if not os.path.exists(port) or not port.is_char_device():
        return Finding("fail", f"{device} is not a serial port", "plug it in, or correct `serial`")
    name = str(port).removeprefix("/dev/")
    free_it = (
        f"use another UART, or stop the getty: systemctl mask --now serial-getty@{name}, "
        "or on BusyBox remove its line from /etc/inittab"
    )
    is_console = name in read_text(root / "sys/class/tty/console/active").split()
    aliases = {name, str(port), str(device)} | ({"console", "/dev/console"} if is_console else set())
    if rival := _rival_reader(port, aliases):
        return Finding("fail", f"{rival} is on {device}, and will take its input", free_it)
    if aliases & set(re.split(r"[:\s]+", re.sub("#.*", "", read_text(root / "etc/inittab")))):
        return Finding("fail", f"/etc/inittab starts a program on {device}", free_it)
    info = port.stat()
    if not account.may(os.R_OK | os.W_OK, info):
        user = _user_name(account.uid)
        fix = f"usermod -aG {_group_name(info.st_gid)} {user}; under systemd, install the serial.conf drop-in"
        return Finding("warn", f"{user} may not open {device}", fix)
    if is_console:
        return Finding("warn", f"{device} is the kernel's console, so its messages will interleave", free_it)
    return Finding("ok", f"no getty is on {device}")


def _rival_reader(port: Path, aliases: set[str]) -> str | None:
    """A getty, or the login and shell that it has become."""
    for process in psutil.process_iter(["name", "cmdline", "terminal"]):
        name, words = process.info["name"] or "", process.info["cmdline"] or [""]
        is_getty = "getty" in name or any("getty" in os.path.basename(word) for word in words[:2])
        if process.info["terminal"] == str(port) or (is_getty and aliases.intersection(words)):
            return f"{name} (pid {process.pid})"
    return None


def _is_in_memory(path: Path) -> bool:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    place = path.resolve()
    return next((kinds[up] for up in (place, *place.parents) if up in kinds), "") in ("tmpfs", "ramfs")


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return str(gid)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))
