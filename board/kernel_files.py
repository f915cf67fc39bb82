"""Reading /proc and /sys, where a file may be absent on one kernel and fail to read on another."""

import errno
import functools
import os
from pathlib import Path

ROOT = Path("/")

# Failures that are about this process, and say nothing of the file.
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
# One entry for each of the few files that a board has.
_last_readings: dict[Path, str] = {}


@functools.lru_cache(maxsize=16)
def proc_file(root: Path, name: str) -> Path:
    """For the files that each `status` reads, since making a path costs half as much as reading it."""
    return root / "proc" / name


def read_text(path: Path) -> str:
    """The file's text, or "" where the kernel has nothing to say.

    While we cannot open files the last reading stands, so that a hot board is not taken for a cool one.
    """
    try:
        with open(path, "rb", buffering=0) as file:
            _last_readings[path] = os.fsdecode(file.readall() or b"").strip()
    except OSError as error:
        if error.errno not in _OUT_OF_RESOURCES:
            _last_readings.pop(path, None)
    return _last_readings.get(path, "")


def read_number(path: Path) -> float | None:
    try:
        return float(read_text(path))
    except ValueError:
        return None


def read_counters(path: Path, *names: str) -> dict[str, int]:
    """Those of the named `name value` or `Name: value kB` lines that the file has, sizes in bytes."""
    text = "\n" + read_text(path).replace(":", " ")
    counters = {}
    for name in names:
        fields = text.partition(f"\n{name} ")[2].partition("\n")[0].split()
        if fields:
            counters[name] = int(fields[0]) * (1024 if fields[1:] == ["kB"] else 1)
    return counters
