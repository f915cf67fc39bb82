"""The error that building or installing a bundle reports in one message."""

import shlex
import subprocess
from pathlib import Path

_SHOWN_LINES = 25


class BundleError(Exception):
    pass


def run(*command: str | Path) -> str:
    """Runs a command and gives its output. If it fails, the error holds the end of what it printed."""
    words = [str(word) for word in command]
    try:
        result = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise BundleError(f"{words[0]} is not installed") from None
    if result.returncode:
        output = "\n".join((result.stdout + result.stderr).splitlines()[-_SHOWN_LINES:])
        raise BundleError(f"`{shlex.join(words)}` ended with status {result.returncode}:\n{output}")
    return result.stdout.strip()
