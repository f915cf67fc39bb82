"""Cross-compiles llama.cpp and lays out the part of its Python binding that the daemon imports."""

import shutil
from pathlib import Path

from llmuxd.board.cpu import usable_cores
from llmuxd.tools.bundle.errors import run
from llmuxd.tools.bundle.targets import Target
from llmuxd.tools.bundle.toolchain import Toolchain

_BINDING_FILES = ("llama_cpp.py", "_ctypes_extensions.py")
_UNWANTED_PARTS = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "APP")


def add_engine(source: Path, target: Target, toolchain: Toolchain, builds: Path, packages: Path) -> None:
    """`source` is the unpacked llama-cpp-python; `builds` keeps this toolchain's object files."""
    # Nearly all of the compile time is libllama's and all of the arithmetic is ggml's,
    # so libllama is built once, for the toolchain's baseline CPU, and serves each of its targets.
    common = _build(source, target, toolchain, builds / "common", "llama", cpu_flags="")
    tuned = _build(source, target, toolchain, builds / target.name, "ggml", target.cpu_flags)

    binding = packages / "llama_cpp"
    libraries = binding / "lib"
    libraries.mkdir(parents=True)
    for built in (common / "libllama.so", *sorted(tuned.glob("libggml*.so"))):
        soname = built.readlink()
        toolchain.copy_stripped(built, libraries / soname)
        (libraries / built.name).symlink_to(soname)
    for library in toolchain.runtime_libraries():
        toolchain.copy_stripped(library, libraries / library.name)

    for name in _BINDING_FILES:
        shutil.copy(source / "llama_cpp" / name, binding)
    # The binding's own __init__ imports numpy.
    (binding / "__init__.py").touch()


def _build(
    source: Path, target: Target, toolchain: Toolchain, directory: Path, goal: str, cpu_flags: str
) -> Path:
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_SYSTEM_NAME": "Linux",
        "CMAKE_SYSTEM_PROCESSOR": target.processor,
        "CMAKE_C_COMPILER": toolchain.cc,
        "CMAKE_CXX_COMPILER": toolchain.cxx,
        "CMAKE_C_FLAGS": cpu_flags,
        "CMAKE_CXX_FLAGS": cpu_flags,
        "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
        "CMAKE_INSTALL_RPATH": "$ORIGIN",
        "BUILD_SHARED_LIBS": "ON",
        "GGML_NATIVE": "OFF",
        "GGML_CCACHE": "OFF",
        # Its FP16 loads do not compile for ARMv7.
        "GGML_LLAMAFILE": "ON" if target.bits == 64 else "OFF",
        **{f"LLAMA_BUILD_{part}": "OFF" for part in _UNWANTED_PARTS},
    }
    definitions = (f"-D{name}={value}" for name, value in settings.items())
    run("cmake", "-S", source / "vendor/llama.cpp", "-B", directory, *definitions)
    run("cmake", "--build", directory, "--target", goal, "--parallel", str(usable_cores()))
    return directory / "bin"
