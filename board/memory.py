"""How much memory the machine and our cgroups leave us, and how much we hold."""

import mmap
import re
from dataclasses import dataclass
from pathlib import Path

from llmuxd.board.cgroups import cgroup_directories
from llmuxd.board.kernel_files import ROOT, proc_file, read_counters, read_number, read_text

_MIB = 1024 * 1024
# Left to other programs and the page cache: a share of what is available, and no less than this.
_HEADROOM_SHARE = 0.08
_LEAST_HEADROOM = 16 * _MIB
# A cgroup is also charged for page tables, socket buffers and dirty pages, which our resident size omits.
_CGROUP_HEADROOM = 16 * _MIB
# v1 writes "no limit" as the largest page count, which is below 2**43 bytes on a 32-bit kernel.
_NO_LIMIT = 2**42


@dataclass(frozen=True)
class CgroupLimit:
    directory: Path
    limit_bytes: int

    def available_bytes(self) -> int:
        """The room under the limit, counting page cache that nobody has mapped as room."""
        is_v2 = (self.directory / "memory.current").exists()
        usage = read_number(self.directory / ("memory.current" if is_v2 else "memory.usage_in_bytes")) or 0
        names = (
            ("active_file", "inactive_file", "file_mapped")
            if is_v2
            else ("total_active_file", "total_inactive_file", "total_mapped_file")
        )
        stat = read_counters(self.directory / "memory.stat", *names)
        active, inactive, mapped = (stat.get(name, 0) for name in names)
        return max(0, self.limit_bytes - int(usage) + max(0, active + inactive - mapped))


def cgroup_limits(root: Path = ROOT) -> list[CgroupLimit]:
    limits = []
    for directory in cgroup_directories("memory", root):
        values = (
            read_number(directory / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        )
        if set_values := [value for value in values if value is not None and value < _NO_LIMIT]:
            limits.append(CgroupLimit(directory, int(min(set_values))))
    return limits


def machine_memory(root: Path = ROOT) -> tuple[int, int]:
    """Total and available bytes."""
    info = read_counters(proc_file(root, "meminfo"), "MemTotal", "MemAvailable")
    return info["MemTotal"], info["MemAvailable"]


def _spoken_for_bytes(root: Path) -> int:
    """Free memory that the video pipeline may take at any moment: a CMA area that the boot arguments ask for.

    The area that a distribution's kernel sets aside by default mostly stays unclaimed, so it is ours to use.
    """
    if not re.search(r"(?<!\S)(cma|mmz\w*)=", read_text(root / "proc/cmdline")):
        return 0
    return read_counters(proc_file(root, "meminfo"), "CmaFree").get("CmaFree", 0)


def default_budget(root: Path = ROOT) -> int:
    """The bytes that this process may hold at its peak."""
    status = read_counters(proc_file(root, "self/status"), "VmRSS", "RssAnon")
    # MemAvailable already counts our mapped files as reclaimable. RssAnon needs Linux 4.5.
    held = status.get("RssAnon", status["VmRSS"])
    reachable = machine_memory(root)[1] - _spoken_for_bytes(root) + held
    budgets = [reachable - max(_LEAST_HEADROOM, int(reachable * _HEADROOM_SHARE))]
    for cgroup in cgroup_limits(root):
        budgets.append(min(cgroup.limit_bytes, cgroup.available_bytes() + held) - _CGROUP_HEADROOM)
    return max(0, min(budgets)) // _MIB * _MIB


def process_memory(root: Path = ROOT) -> tuple[int, int]:
    """Our resident bytes, now and at their peak."""
    # psutil has no peak, and getrusage's is inherited from whatever ran before exec.
    status = read_counters(proc_file(root, "self/status"), "VmRSS", "VmHWM")
    return status["VmRSS"], status["VmHWM"]


def resident_file_bytes(root: Path = ROOT) -> int:
    """The part of our resident size that is mapped from files."""
    return int(read_text(proc_file(root, "self/statm")).split()[2]) * mmap.PAGESIZE
