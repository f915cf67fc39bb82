"""What the board is, and how hard pressed it is."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.board.cpu import cpu_features, usable_cores
from llmuxd.board.headroom import memory_pressure
from llmuxd.board.heat import Heat
from llmuxd.board.kernel_files import ROOT, read_counters, read_text
from llmuxd.board.memory import cgroup_limits, machine_memory

# By the part of a device tree `compatible` entry after the vendor, which HiSilicon's SDKs spell variously.
_SOCS = {
    "hi3519dv500": "Hi3519DV500",
    "hi3519av100": "Hi3519AV100",
    "hi3519v101": "Hi3519V101",
    "zynq-7000": "Zynq-7000",
    "zynqmp": "Zynq UltraScale+",
}
# The features that decide which of the engine's kernels can run; x86 lists a hundred others.
_ENGINE_FEATURES = frozenset(
    {
        "neon",
        "vfpv3",
        "vfpv4",
        "asimd",
        "asimddp",
        "asimdhp",
        "i8mm",
        "sve",
        "avx",
        "avx2",
        "avx512f",
        "f16c",
        "fma",
    }
)


class Strain(NamedTuple):
    temperature_c: float | None
    trip_c: float | None  # where the kernel starts to throttle
    throttled: bool | None


class Board:
    """Finds the kernel's files once, so that each reading is cheap."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._heat = Heat(root)
        self._identity = {
            "soc": _soc(root),
            "machine": os.uname().machine,
            "cores": usable_cores(root),
            "features": sorted(cpu_features(root) & _ENGINE_FEATURES),
            "cma_total_bytes": read_counters(root / "proc/meminfo", "CmaTotal").get("CmaTotal"),
            "kernel_mem": " ".join(re.findall(r"(?<!\S)mem=(\S+)", read_text(root / "proc/cmdline"))) or None,
            "cgroup_limit_bytes": min((cgroup.limit_bytes for cgroup in cgroup_limits(root)), default=None),
        }

    def describe(self) -> dict[str, Any]:
        """The `board` part of `status`."""
        total, available = machine_memory(self._root)
        return self._identity | {
            "mem_total_bytes": total,
            "mem_available_bytes": available,
            "memory_pressure": memory_pressure(self._root),
            "temperature_c": self._heat.temperature()[0],
            "throttled": self._heat.throttled(),
        }

    def strain(self) -> Strain:
        return Strain(*self._heat.temperature(), self._heat.throttled())


def _soc(root: Path) -> str:
    entries = read_text(root / "proc/device-tree/compatible").lower().split("\0")
    parts = (entry.partition(",")[2] for entry in entries)
    return next((_SOCS[part] for part in parts if part in _SOCS), "generic")
