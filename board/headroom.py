"""How much more memory this process could take without endangering anyone. It needs no PSI or cgroups."""

import re
from pathlib import Path

from llmuxd.board.kernel_files import ROOT, proc_file, read_counters, read_text
from llmuxd.board.memory import cgroup_limits

_MIB = 1024 * 1024
# Memory is scarce once less than this is available.
_FLOOR_SHARE = 0.04
_HIGHEST_FLOOR = 32 * _MIB
_CGROUP_FLOOR = 8 * _MIB
_THRASHING_PERCENT = 10.0
_ANONYMOUS_LISTS = ("Active(anon)", "Inactive(anon)", "Unevictable")


def memory_pressure(root: Path = ROOT) -> float | None:
    """Percent of the last 10 s in which every task was stalled on memory."""
    match = re.search(r"full avg10=([0-9.]+)", read_text(proc_file(root, "pressure/memory")))
    return float(match[1]) if match else None


class Headroom:
    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._cgroups = cgroup_limits(root)

    def spare_bytes(self, lent: int = 0, taken_back: int = 0, mapped: int = 0) -> int:
        """Negative when memory is scarce. The arguments are ours, though the kernel may call them available.

        Pages that were `lent` with MADV_FREE stay on its file lists after they are `taken_back`, until it
        next tries to reclaim them.
        """
        info = read_counters(
            proc_file(self._root, "meminfo"),
            "MemTotal",
            "MemAvailable",
            "AnonPages",
            "Shmem",
            *_ANONYMOUS_LISTS,
        )
        listed = sum(info.get(name, 0) for name in _ANONYMOUS_LISTS)
        on_file_lists = info.get("AnonPages", 0) + info.get("Shmem", 0) - listed
        ours = lent + min(taken_back, max(0, on_file_lists - lent))
        floor = min(int(info["MemTotal"] * _FLOOR_SHARE), _HIGHEST_FLOOR)
        in_cgroups = (cgroup.available_bytes() - _CGROUP_FLOOR for cgroup in self._cgroups)
        return min([info["MemAvailable"] - floor - mapped, *in_cgroups]) - ours

    def is_thrashing(self) -> bool:
        return (memory_pressure(self._root) or 0.0) >= _THRASHING_PERCENT
