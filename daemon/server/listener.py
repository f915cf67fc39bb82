"""Owns the socket's path."""

import contextlib
import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from llmuxd.daemon.common.errors import StartupError


def claim_path(path: Path) -> None:
    """Makes `path` this process's to listen on, until it ends, and clears a dead daemon's socket from it."""
    try:
        path.parent.mkdir(mode=0o700 if os.geteuid() else 0o755, parents=True, exist_ok=True)
        lock = os.open(f"{path}.lock", os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with contextlib.suppress(FileNotFoundError):
            _clear_stale(path)
    except BlockingIOError:
        raise StartupError(f"another llmuxd is already running on {path}") from None
    except OSError as error:
        raise StartupError(
            f"cannot use the socket path {path}: {error.strerror}; name another with --socket"
        ) from None


def _clear_stale(path: Path) -> None:
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise StartupError(f"{path} exists and is not a socket; move it, or name another path with --socket")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
    raise StartupError(f"another program is listening on {path}")


@contextlib.contextmanager
def bound_socket(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as listener:
        # The mode comes from the umask, as a later chmod would leave a moment when anyone could connect.
        umask = os.umask(0o117)
        try:
            listener.bind(str(path))
        except OSError as error:
            raise StartupError(f"cannot listen on {path}: {error.strerror}") from None
        finally:
            os.umask(umask)
        bound = path.lstat()
        try:
            listener.listen()
            yield listener
        finally:
            # By now the name may be another daemon's, or a file's.
            with contextlib.suppress(OSError):
                if os.path.samestat(bound, path.lstat()):
                    path.unlink()
