"""The cores that we may use, and the instructions that they have."""

import os
import re
from pathlib import Path

from llmuxd.board.cgroups import cgroup_directories
from llmuxd.board.kernel_files import ROOT, read_text

# The most CPUs that Linux can be built for.
_MAX_CPUS = 8192


def usable_cores(root: Path = ROOT) -> int:
    """How many threads can compute at once: physical cores in our affinity mask, within any CPU quota."""
    # psutil counts the whole machine's physical cores, not those of a mask.
    cores = {
        read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
    }
    # Quotas round down: engine threads spin while they wait, so one throttled thread stalls the rest.
    return max(1, min([len(cores), *_whole_core_quotas(root)]))


def _whole_core_quotas(root: Path) -> list[int]:
    quotas = []
    for directory in cgroup_directories("cpu", root):
        quota, period = read_text(directory / "cpu.max").split() or (
            read_text(directory / "cpu.cfs_quota_us"),
            read_text(directory / "cpu.cfs_period_us"),
        )
        if quota.isdigit():
            quotas.append(int(quota) // int(period))
    return quotas


def cpu_features(root: Path = ROOT) -> frozenset[str]:
    """The kernel's names for the features that every core has: `asimddp`, `neon`, `avx2`."""
    lines = re.findall(r"^(?:Features|flags)\s*:(.*)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return frozenset.intersection(*(frozenset(line.split()) for line in lines or [""]))


def parse_cpu_list(text: str) -> frozenset[int]:
    """The CPU numbers in a list such as `0,2-3`."""
    cpus: set[int] = set()
    for item in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", item)
        if not match:
            raise ValueError(f"{item.strip()!r} is not a CPU number or a range, as in 0,2-3")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"the range {first}-{last} runs backwards")
        if last >= _MAX_CPUS:
            raise ValueError(f"there is no CPU {last}: CPU numbers are below {_MAX_CPUS}")
        cpus.update(range(first, last + 1))
    return frozenset(cpus)
