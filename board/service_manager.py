"""What systemd expects of a service: sd_notify(3), sd_listen_fds(3) and the journal's prefixes."""

import contextlib
import os
import socket

_FIRST_PASSED_DESCRIPTOR = 3
_STDERR = 2


def notify(*lines: str) -> None:
    """Sends assignments such as `READY=1`. Never blocks for long, and a manager that is gone is no error."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    # A line break inside a status text would start another assignment.
    message = "\n".join(" ".join(line.splitlines()) for line in lines)
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.settimeout(1)
        manager.sendto(message.encode(errors="replace"), address)


def inherited_listener() -> socket.socket | None:
    """The listening socket of socket activation, once. Raises ValueError if something else was passed."""
    pid, count = os.environ.pop("LISTEN_PID", None), os.environ.pop("LISTEN_FDS", "0")
    os.environ.pop("LISTEN_FDNAMES", None)
    if pid != str(os.getpid()) or count == "0":
        return None
    if count != "1":
        raise ValueError(
            f"the service manager passed {count} sockets; the socket unit must have one ListenStream="
        )
    listener = socket.socket(fileno=_FIRST_PASSED_DESCRIPTOR)
    listener.set_inheritable(False)
    is_unix_stream = (listener.family, listener.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
    if not (is_unix_stream and listener.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)):
        listener.close()
        raise ValueError(
            "the socket unit must pass a listening Unix socket: ListenStream=PATH, with Accept=no"
        )
    return listener


def watchdog_interval() -> float | None:
    """The seconds between `WATCHDOG=1` pings, or None if no watchdog watches this process."""
    our_pid = str(os.getpid())
    microseconds = int(os.environ.get("WATCHDOG_USEC", "0"))
    if not microseconds or os.environ.get("WATCHDOG_PID", our_pid) != our_pid:
        return None
    return microseconds / 2 / 1e6


def logs_to_journal() -> bool:
    """Whether stderr is the journal, which reads a priority from a prefix such as `<4>`."""
    stderr = os.fstat(_STDERR)
    return os.environ.get("JOURNAL_STREAM") == f"{stderr.st_dev}:{stderr.st_ino}"
