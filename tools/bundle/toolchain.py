"""A GCC cross toolchain: Debian's, or one from a vendor's SDK."""

import hashlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from llmuxd.tools.bundle.errors import BundleError, run
from llmuxd.tools.bundle.targets import Target


@dataclass(frozen=True)
class Toolchain:
    cc: Path
    cxx: Path
    strip: Path
    triplet: str

    @classmethod
    def find(cls, prefix: str, target: Target) -> Toolchain:
        """`prefix` is what comes before `gcc`, with or without a directory and the last dash."""
        prefix = os.path.expanduser(prefix).removesuffix("gcc").removesuffix("-") + "-"
        paths = []
        for tool in ("gcc", "g++", "strip"):
            if not (path := shutil.which(prefix + tool)):
                is_debian = prefix == target.default_toolchain
                hint = f"; on Debian: apt-get install g++-{prefix[:-1]}" if is_debian else ""
                raise BundleError(f"{prefix}{tool} was not found{hint}")
            paths.append(Path(path).absolute())
        cc, cxx, strip = paths
        triplet = run(cc, "-dumpmachine")
        if not triplet.startswith(target.processor):
            raise BundleError(
                f"{cc} builds for {triplet}, but {target.name} needs a {target.bits}-bit ARM toolchain"
            )
        return cls(cc, cxx, strip, triplet)

    @property
    def cache_key(self) -> str:
        return hashlib.sha256(bytes(self.cxx)).hexdigest()[:12]

    def runtime_libraries(self) -> list[Path]:
        """GCC's own libraries, which a small root file system often lacks. The C library is the board's."""
        names = ("libstdc++.so.6", "libgcc_s.so.1", "libgomp.so.1")
        # GCC answers with the bare name for a library that it was built without.
        paths = (Path(run(self.cxx, f"-print-file-name={name}")) for name in names)
        return [path for path in paths if path.is_absolute()]

    def copy_stripped(self, library: Path, destination: Path) -> None:
        run(self.strip, "--strip-unneeded", "-o", destination, library)
