"""Builds the tarball for one target."""

import fcntl
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from llmuxd.protocol.version import VERSION
from llmuxd.tools.bundle.cross_engine import add_engine
from llmuxd.tools.bundle.cross_psutil import PSUTIL_VERSION, add_psutil
from llmuxd.tools.bundle.errors import BundleError
from llmuxd.tools.bundle.pure_python import add_pure_python, standard_modules
from llmuxd.tools.bundle.targets import Target
from llmuxd.tools.bundle.toolchain import Toolchain
from llmuxd.tools.engine_source import engine_source, unpacked_sdist

_HERE = Path(__file__).resolve().parent
_CHECKOUT = _HERE.parents[1]


def build_bundle(target: Target, toolchain: Toolchain, cache: Path, output: Path) -> Path:
    if not (_CHECKOUT / "systemd").is_dir():
        raise BundleError("bundles are built in a checkout of llmuxd, which has the service files")
    cache.mkdir(parents=True, exist_ok=True)
    output.mkdir(parents=True, exist_ok=True)
    name = f"llmuxd-{VERSION}-{target.name}"
    tarball = output / f"{name}.tar.gz"
    with open(cache / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=output) as scratch:
        # Targets share object files.
        fcntl.flock(lock, fcntl.LOCK_EX)
        tree = Path(scratch, name)
        lay_out_portable_part(tree, target)
        _add_native_part(tree, target, toolchain, cache)
        with tarfile.open(Path(scratch, tarball.name), "w:gz", format=tarfile.GNU_FORMAT) as archive:
            archive.add(tree, name, filter=_owned_by_root)
        Path(scratch, tarball.name).replace(tarball)
    return tarball


def lay_out_portable_part(tree: Path, target: Target) -> None:
    add_pure_python(tree / "packages")
    shutil.copytree(_CHECKOUT / "systemd", tree / "service")
    shutil.copy(_HERE / "install.sh", tree)
    shutil.copy(_CHECKOUT / "LICENSE", tree)
    (tree / "target.txt").write_text(f"{target.name}\n")
    (tree / "python-modules.txt").write_text("\n".join(standard_modules(tree / "packages/llmuxd")) + "\n")


def _add_native_part(tree: Path, target: Target, toolchain: Toolchain, cache: Path) -> None:
    packages = tree / "packages"
    psutil = unpacked_sdist("psutil", PSUTIL_VERSION)
    add_psutil(psutil, toolchain, packages)
    shutil.copy(psutil / "LICENSE", packages / "psutil")

    engine = engine_source()
    print(f"Compiling the engine with {toolchain.cxx}: about 5 minutes on 2 cores, once", file=sys.stderr)
    add_engine(engine, target, toolchain, cache / "build" / toolchain.cache_key / engine.name, packages)
    shutil.copy(engine / "LICENSE.md", packages / "llama_cpp")
    shutil.copy(engine / "vendor/llama.cpp/LICENSE", packages / "llama_cpp/lib")


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Whoever built it and with whatever umask, all can read it and only root can change it."""
    member.uid = member.gid = 0
    member.uname = member.gname = "root"
    member.mode = 0o755 if member.mode & 0o100 else 0o644
    return member
