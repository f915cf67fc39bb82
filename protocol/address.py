"""Where the daemon's socket is."""

import os
from pathlib import Path

from llmuxd.protocol.errors import Code, LlmuxdError

SYSTEM_SOCKET = Path("/run/llmuxd/llmuxd.sock")
MAX_PATH_BYTES = 107

SocketPath = str | os.PathLike[str]


def checked_socket_path(path: SocketPath) -> Path:
    size = len(os.fsencode(path))
    if size > MAX_PATH_BYTES:
        raise LlmuxdError(
            Code.INVALID_REQUEST,
            f"the socket path {path} is too long: {size} bytes, and Linux allows {MAX_PATH_BYTES}; "
            "name a shorter one with --socket or LLMUXD_SOCKET",
            asked=size,
            limit=MAX_PATH_BYTES,
        )
    return Path(path)


def daemon_socket_path() -> Path:
    """Where a daemon listens by default. It makes the directory, with mode 0700 for a user's own."""
    if named := os.environ.get("LLMUXD_SOCKET"):
        return checked_socket_path(named)
    return checked_socket_path(SYSTEM_SOCKET if _is_system_user() else _user_sockets()[0])


def client_socket_paths() -> list[Path]:
    """The sockets that a client tries, in order: the user's own daemon comes before the system's."""
    if named := os.environ.get("LLMUXD_SOCKET"):
        return [checked_socket_path(named)]
    own = [] if _is_system_user() else _user_sockets()
    return [*filter(os.path.exists, own), SYSTEM_SOCKET]


def client_socket_path() -> Path:
    return client_socket_paths()[0]


def _is_system_user() -> bool:
    return os.geteuid() == 0 or os.access(SYSTEM_SOCKET.parent, os.W_OK)


def _user_sockets() -> list[Path]:
    # Never under /tmp, where another user could take the name first and read every prompt.
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.geteuid()}")
    places = [runtime / "llmuxd"] if os.access(runtime, os.W_OK) else []
    places.append(Path(os.path.expanduser("~/.llmuxd")))
    return [place / SYSTEM_SOCKET.name for place in places]
