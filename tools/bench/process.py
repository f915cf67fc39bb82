"""A server process that the benchmark starts, measures and stops."""

import os
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from llmuxd.board.kernel_files import read_counters

HANG_SECONDS = 900  # generous: a board takes minutes over a long prompt


class BenchError(Exception):
    """A workload could not be measured."""


class Skipped(Exception):
    """A workload needs something that is not installed."""


class Process:
    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, str] | None = None) -> None:
        self._log = log
        with log.open("wb") as output:
            self._child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **(env or {})},
            )
        self.pid = self._child.pid

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        def ready_or_dead() -> bool:
            if self._child.poll() is not None:
                last_lines = " ".join(self._log.read_text(errors="replace").splitlines()[-3:])
                raise BenchError(f"the server exited with status {self._child.returncode}: {last_lines}")
            return is_ready()

        try:
            wait_until(ready_or_dead)
        except BaseException:
            self.stop(kill=True)
            raise

    def peak_bytes(self) -> int:
        """VmHWM, summed over the process and its children."""
        pids = [self.pid, *(child.pid for child in psutil.Process(self.pid).children(recursive=True))]
        return sum(read_counters(Path(f"/proc/{pid}/status"), "VmHWM").get("VmHWM", 0) for pid in pids)

    def resident_bytes(self) -> int:
        return int(psutil.Process(self.pid).memory_info().rss)

    def unreclaimable_bytes(self) -> int:
        """What the kernel cannot take without swap: anonymous pages, less those marked MADV_FREE."""
        sizes = read_counters(Path(f"/proc/{self.pid}/smaps_rollup"), "Anonymous", "LazyFree")
        if not sizes:
            raise Skipped("this kernel has no smaps_rollup")
        return sizes["Anonymous"] - sizes["LazyFree"]

    def cpu_seconds(self) -> float:
        # The process's own CPU clock, as clock_getcpuclockid(3) names it. /proc counts only in 10 ms ticks.
        return time.clock_gettime(~self.pid << 3 | 2)

    def wake_ups(self) -> int:
        threads = psutil.Process(self.pid).threads()
        return sum(psutil.Process(thread.id).num_ctx_switches().voluntary for thread in threads)

    def stop(self, kill: bool = False) -> None:
        try:
            if not kill:
                self._child.terminate()
                self._child.wait(60)
        finally:
            self._child.kill()
            self._child.wait()


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"nothing happened for {HANG_SECONDS} s")
        time.sleep(0.005)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(address: Path | int) -> bool:
    """On a Unix socket, or on a loopback port."""
    if isinstance(address, Path):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(address)) == 0
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", address)) == 0
