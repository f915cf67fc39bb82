"""The daemon that a soak starts for itself, and may slow down and restart."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from llmuxd.tools.bench.process import Process, is_listening
from llmuxd.tools.soak.link import Fault
from llmuxd.tools.soak.slowdown import Slowdown

_LOG_LINES = 40
_EXIT_SECONDS = 0.5  # its sockets close a moment before it can be waited for


class Daemon:
    def __init__(self, directory: Path, options: Mapping[str, object], slowdown: int = 1) -> None:
        """`options` are configuration keys; those that are None are left out."""
        directory.mkdir()
        self.socket, self.state, self._log = directory / "socket", directory / "state", directory / "log"
        options = {"socket": self.socket, "state_dir": self.state, **options}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value is not None]
        self._command = [sys.executable, "-m", "llmuxd.daemon", *flags]
        self._factor = slowdown
        self.logs: list[str] = []  # one for each time that it was stopped
        self.killed_logs: list[str] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A broken promise leaves as a Fault with the log's last lines."""
        self.start()
        try:
            yield
            self.stop()
        except (Fault, OSError) as fault:
            raise Fault(f"{fault}\n{self.log_ending()}{self._fate()}") from None
        finally:
            self._slowdown.end()
            self.process.stop(kill=True)

    def start(self) -> None:
        self.process = Process(self._command, self._log)
        self.process.wait_until(lambda: is_listening(self.socket))
        self._slowdown = Slowdown(self.process.pid, self._factor)

    def stop(self) -> None:
        self._slowdown.end()
        self.process.stop()
        self.logs.append(self._log.read_text(errors="replace"))

    def kill(self) -> None:
        self._slowdown.end()
        self.process.stop(kill=True)
        self.killed_logs.append(self._log.read_text(errors="replace"))

    def _fate(self) -> str:
        """A daemon that is killed, or crashes in the engine, logs nothing."""
        time.sleep(_EXIT_SECONDS)
        with contextlib.suppress(ChildProcessError):
            if ended := os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                how = "status" if ended.si_code == os.CLD_EXITED else "signal"
                return f"\nthe daemon ended with {how} {ended.si_status}"
        return ""

    def log_ending(self) -> str:
        return "\n".join(self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
