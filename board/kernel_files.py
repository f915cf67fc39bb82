"""Reading /proc and /sys, where a file may be absent on one kernel and fail to read on another."""

import os
from pathlib import Path

ROOT = Path("/")


def read_text(path: Path) -> str:
    """The file's text, or "" where the kernel has nothing to say."""
    try:
        with open(path, "rb", buffering=0) as file:
            return os.fsdecode(file.readall() or b"").strip()
    except OSError:
        return ""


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
