"""The cores that we may use, how busy they are, and the instructions that they have."""

import contextlib
import ctypes
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from llmuxd.board.cgroups import cgroup_directories
from llmuxd.board.kernel_files import ROOT, read_counters, read_text

# The most CPUs that Linux can be built for.
_MAX_CPUS = 8192
# Columns of /proc/stat.
_IDLE, _IOWAIT = 3, 4

# The bits of <asm/hwcap.h> that an engine build can depend on.
_AT_HWCAP, _AT_HWCAP2 = 16, 26
_ARM32_HWCAPS = {_AT_HWCAP: {"neon": 12, "vfpv3": 13, "vfpv4": 16, "idivt": 18}}
_ARM64_HWCAPS = {
    _AT_HWCAP: {"fp": 0, "asimd": 1, "atomics": 8, "fphp": 9, "asimdhp": 10, "asimddp": 20, "sve": 22},
    _AT_HWCAP2: {"sve2": 1, "i8mm": 13, "sme": 23, "sme2": 37},
}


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


class CpuTimes(NamedTuple):
    idle_seconds: dict[int, float]  # since boot, for each CPU in our affinity mask
    ticks: int  # of every kind, on those CPUs: it stands still where a sandbox keeps no accounts
    is_whole_machine: bool = False  # the mask leaves out no CPU


def read_cpu_times(root: Path = ROOT) -> CpuTimes | None:
    """None unless the kernel accounts for every CPU that we may use."""
    # psutil numbers CPUs by their place in the list, which is wrong once one is offline.
    text = read_text(root / "proc/stat")
    rows = {int(cpu): row.split() for cpu, row in re.findall(r"\ncpu(\d+)((?: \d+){5,})", text)}
    ours = os.sched_getaffinity(0)
    if not ours <= rows.keys():
        return None
    tick = 1 / os.sysconf("SC_CLK_TCK")
    return CpuTimes(
        {cpu: (int(rows[cpu][_IDLE]) + int(rows[cpu][_IOWAIT])) * tick for cpu in ours},
        sum(int(ticks) for cpu in ours for ticks in rows[cpu]),
        ours == rows.keys(),
    )


def runnable_elsewhere(root: Path = ROOT) -> int:
    """How many threads of other processes, on any CPU, are running or waiting to at this instant."""
    count = read_counters(root / "proc/stat", "procs_running").get("procs_running", 0)
    for path in root.glob("proc/self/task/*/stat"):
        # Not `read_text`, which would remember every thread that has ever been.
        with contextlib.suppress(OSError):
            count -= path.read_bytes().rpartition(b") ")[2].startswith(b"R")
    return max(0, count)


def cpu_features(root: Path = ROOT) -> frozenset[str]:
    """The kernel's names for the features that every core has: `asimddp`, `neon`, `avx2`."""
    if root == ROOT and os.uname().machine.startswith(("arm", "aarch64")):
        return _arm_features()
    lines = re.findall(r"^(?:Features|flags)\s*:(.*)", read_text(root / "proc/cpuinfo"), re.MULTILINE)
    return frozenset.intersection(*(frozenset(line.split()) for line in lines or [""]))


def _arm_features() -> frozenset[str]:
    """From the auxiliary vector. Unlike /proc/cpuinfo, it is right for our word size and under qemu-user."""
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.argtypes, getauxval.restype = [ctypes.c_ulong], ctypes.c_ulong
    words = _ARM64_HWCAPS if sys.maxsize > 2**32 else _ARM32_HWCAPS
    return frozenset(
        name for word, bits in words.items() for name, bit in bits.items() if getauxval(word) >> bit & 1
    )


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
