"""Makes a daemon see a board's memory in place of this machine's, with a neighbour that a test can grow."""

import os
import signal

from support.daemon import wait_until

_SITE = """
import ctypes, signal
from pathlib import Path

from llmuxd.board import headroom
from llmuxd.board.kernel_files import read_counters

PAGEOUT = 21
HERE = Path(__file__).parent


def meminfo(path, *names):
    ours = read_counters(Path("/proc/self/smaps_rollup"), "Anonymous", "LazyFree")
    left = int((HERE / "left").read_text()) << 20
    return {"MemTotal": 476 << 20, "MemAvailable": left - ours["Anonymous"] + ours["LazyFree"]}


def reclaim(*_):
    for row in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if len(row) == 5 and row[1] == "rw-p":
            start, end = (int(edge, 16) for edge in row[0].split("-"))
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), PAGEOUT)
    (HERE / "reclaimed").touch()


headroom.read_counters = meminfo
headroom.cgroup_limits = lambda root: []
headroom.memory_pressure = lambda root: None
signal.signal(signal.SIGUSR1, reclaim)
"""


class SmallBoard:
    """It has neither PSI nor cgroups."""

    def __init__(self, directory):
        self._directory = directory
        (directory / "sitecustomize.py").write_text(_SITE)
        self.env = {"PYTHONPATH": os.pathsep.join([str(directory), os.environ.get("PYTHONPATH", "")])}
        self.leave(436)

    def leave(self, mib):
        """How much the other programs leave."""
        (self._directory / "draft").write_text(str(mib))
        (self._directory / "draft").replace(self._directory / "left")

    def reclaim(self, daemon):
        """Has the real kernel take all that the daemon has lent it."""
        (self._directory / "reclaimed").unlink(missing_ok=True)
        daemon.process.send_signal(signal.SIGUSR1)
        wait_until((self._directory / "reclaimed").exists)
