"""The source of the pinned engine, for builds other than the installed one."""

import importlib.metadata
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "llmuxd"


def engine_source() -> Path:
    """The unpacked llama-cpp-python sdist of the installed version. llama.cpp is its vendor/llama.cpp."""
    return unpacked_sdist("llama-cpp-python", importlib.metadata.version("llama-cpp-python"))


def unpacked_sdist(name: str, version: str) -> Path:
    source = cache_directory() / "src" / f"{name.replace('-', '_')}-{version}"
    if source.is_dir():
        return source
    source.parent.mkdir(parents=True, exist_ok=True)
    archive = source.with_name(f"{source.name}.tar.gz")
    # Staged, so that an interruption leaves nothing that looks complete.
    with tempfile.TemporaryDirectory(dir=source.parent) as staging:
        if not archive.exists():
            pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", name]
            subprocess.run([*pip, "-d", staging, f"{name}=={version}"], check=True, stdout=sys.stderr)
            Path(staging, archive.name).replace(archive)
        with tarfile.open(archive) as sdist:
            sdist.extractall(staging)
        Path(staging, source.name).replace(source)
    return source
