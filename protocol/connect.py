"""Reaching a daemon that may still be starting."""

import errno
import socket
import time

from llmuxd.protocol.address import SocketPath, checked_socket_path, client_socket_paths
from llmuxd.protocol.errors import Code, LlmuxdError

CONNECT_TIMEOUT_S = 10.0
RETRY_INTERVAL_S = 0.02

# No socket yet, a socket that nobody listens on yet, and a full backlog.
_NOT_YET = (errno.ENOENT, errno.ECONNREFUSED, errno.EAGAIN)


class Dialer:
    """Never blocks: its caller sleeps between attempts, in its own way."""

    def __init__(self, path: SocketPath | None, timeout: float) -> None:
        self._path = None if path is None else checked_socket_path(path)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout

    def attempt(self) -> socket.socket | None:
        """A connected, non-blocking socket, or None while there is time to try again."""
        paths = [self._path] if self._path else client_socket_paths()
        for path in paths:
            connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                connection.connect(str(path))
            except OSError as error:
                connection.close()
                if error.errno not in _NOT_YET:
                    raise _unreachable(path, error) from None
            else:
                return connection
        if time.monotonic() < self._deadline:
            return None
        places = " or ".join(map(str, paths))
        message = f"no daemon is listening on {places} after {self._timeout:g} s; is llmuxd running?"
        raise LlmuxdError(Code.DISCONNECTED, message, socket=str(paths[0]))


def _unreachable(path: SocketPath, error: OSError) -> LlmuxdError:
    message = f"cannot connect to {path}: {error.strerror}"
    if isinstance(error, PermissionError):
        message += (
            "; only the socket's owner and group may. Add this user to that group "
            "(llmuxd, for the system service) and log in again"
        )
    return LlmuxdError(Code.DISCONNECTED, message, socket=str(path), errno=error.errno)
