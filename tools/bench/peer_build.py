"""Builds llama-server from the engine's own source with the engine's flags, and prints its path."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from llmuxd.tools.engine_source import cache_directory, engine_source

_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DGGML_OPENMP=ON",
    # Nothing that the benchmark does not use: the web page would need a download.
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_OPENSSL=OFF",
]


def build_peer() -> Path:
    source = engine_source()
    build = cache_directory() / "peer" / source.name
    server = build / "bin/llama-server"
    if server.exists():
        return server
    if not shutil.which("cmake"):
        sys.exit("Building llama-server needs cmake, which is not installed.")
    print("Building llama-server: about 8 minutes on two cores, once.", file=sys.stderr)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(len(os.sched_getaffinity(0)))
    for arguments in (
        ["-S", str(source / "vendor/llama.cpp"), "-B", str(build), *_OPTIONS],
        ["--build", str(build), "--target", "llama-server", "--parallel", jobs],
    ):
        subprocess.run(["cmake", *arguments], check=True, stdout=sys.stderr)
    return server


if __name__ == "__main__":
    print(build_peer())
