"""Cross-compiles psutil against Python's stable ABI, so that one build suits any Python on the board."""

import shutil
import sysconfig
import tempfile
from pathlib import Path

from llmuxd.tools.bundle.errors import BundleError, run
from llmuxd.tools.bundle.toolchain import Toolchain

# Exact, because the C files and macros below stand in for this release's setup.py.
PSUTIL_VERSION = "7.2.2"
_C_FILES = ("_psutil_linux.c", "arch/all/*.c", "arch/posix/*.c", "arch/linux/*.c")
_MACROS = (
    "Py_LIMITED_API=0x030A0000",  # for later ones, Python.h leaves out C headers that psutil counts on
    "PSUTIL_POSIX=1",
    "PSUTIL_LINUX=1",
    f"PSUTIL_VERSION={PSUTIL_VERSION.replace('.', '')}",
)
# Of Python's headers only pyconfig.h depends on the machine, and this is all that the stable ABI needs of it.
_PYCONFIG = """\
#define _GNU_SOURCE 1
#define _FILE_OFFSET_BITS 64
#define HAVE_ERRNO_H 1
#define HAVE_STDDEF_H 1
#define HAVE_UNISTD_H 1
#define HAVE_SYS_TYPES_H 1
#define HAVE_PTHREAD_H 1
#define HAVE_SSIZE_T 1
#define SIZEOF_INT __SIZEOF_INT__
#define SIZEOF_LONG __SIZEOF_LONG__
#define SIZEOF_LONG_LONG __SIZEOF_LONG_LONG__
#define SIZEOF_PID_T __SIZEOF_INT__
#define SIZEOF_SIZE_T __SIZEOF_SIZE_T__
#define SIZEOF_VOID_P __SIZEOF_POINTER__
#define SIZEOF_WCHAR_T __SIZEOF_WCHAR_T__
"""


def add_psutil(source: Path, toolchain: Toolchain, packages: Path) -> None:
    our_headers = Path(sysconfig.get_path("include"))
    if not (our_headers / "Python.h").exists():
        raise BundleError(f"{our_headers}/Python.h was not found; on Debian: apt-get install python3-dev")
    package = packages / "psutil"
    package.mkdir()
    for module in source.glob("psutil/*.py"):
        shutil.copy(module, package)

    c_files = [path for pattern in _C_FILES for path in sorted((source / "psutil").glob(pattern))]
    with tempfile.TemporaryDirectory() as scratch:
        headers = shutil.copytree(our_headers, Path(scratch, "include"))
        (headers / "pyconfig.h").write_text(_PYCONFIG)
        options = ("-shared", "-fPIC", "-O2", "-s", "-Werror=implicit-function-declaration", f"-I{headers}")
        macros = (f"-D{macro}" for macro in _MACROS)
        run(toolchain.cc, *options, *macros, *c_files, "-o", package / "_psutil_linux.abi3.so")
