"""The CPUs that a bundle can be built for."""

import os
import sys
from dataclasses import dataclass

from llmuxd.board.cpu import cpu_features
from llmuxd.tools.bundle.errors import BundleError

_DEBIAN_ARM64 = "aarch64-linux-gnu-"
_DEBIAN_ARMHF = "arm-linux-gnueabihf-"


@dataclass(frozen=True)
class Target:
    name: str
    bits: int
    default_toolchain: str
    # The float ABI is left to the toolchain, which knows its board's: some vendors' is softfp.
    cpu_flags: str
    # What the CPU must have for code compiled with those flags to run.
    features: tuple[str, ...]

    @property
    def processor(self) -> str:
        return "aarch64" if self.bits == 64 else "arm"


# The fastest first, so that the first one a CPU can run is the one to recommend.
TARGETS = {
    target.name: target
    for target in (
        Target(
            "cortex-a55",
            64,
            _DEBIAN_ARM64,
            "-march=armv8.2-a+dotprod+fp16 -mtune=cortex-a55",
            ("asimd", "atomics", "asimddp", "asimdhp"),
        ),
        Target("cortex-a53", 64, _DEBIAN_ARM64, "-march=armv8-a -mtune=cortex-a53", ("asimd",)),
        Target(
            "cortex-a7", 32, _DEBIAN_ARMHF, "-mcpu=cortex-a7 -mfpu=neon-vfpv4", ("neon", "vfpv4", "idivt")
        ),
        Target("cortex-a9", 32, _DEBIAN_ARMHF, "-mcpu=cortex-a9 -mfpu=neon-fp16", ("neon", "vfpv3")),
    )
}


def check_cpu(name: str) -> None:
    """Refuses a bundle that this CPU or this Python cannot run, before any of its native code is loaded."""
    bits, features = 64 if sys.maxsize > 2**32 else 32, cpu_features()
    suitable = [
        each.name for each in TARGETS.values() if each.bits == bits and features >= set(each.features)
    ]
    if name in suitable:
        return
    target = TARGETS[name]
    if not suitable:
        raise BundleError(f"this bundle is for {name}, but this {os.uname().machine} CPU is no ARM with NEON")
    missing = ", ".join(feature for feature in target.features if feature not in features)
    cause = f"this CPU lacks {missing}" if target.bits == bits else f"this Python is {bits}-bit"
    raise BundleError(f"this bundle is for {name}, but {cause}; use the {suitable[0]} bundle")
