"""Runs the installed llmuxctl."""

import contextlib
import fcntl
import os
import subprocess
import sys
import termios
from pathlib import Path

from support.terminal import Terminal

LLMUXCTL = Path(sys.executable).with_name("llmuxctl")


def command(socket, *words):
    return [LLMUXCTL, "--socket", socket, *map(str, words)]


def ctl(socket, *words, stdin="", env=None):
    return subprocess.run(
        command(socket, *words),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        env=os.environ | (env or {}),
        timeout=120,
    )


@contextlib.contextmanager
def at_terminal(socket, *words, term="xterm"):
    """Gives the process and its controlling terminal, so that Ctrl-C is a real one."""
    with Terminal() as terminal:
        process = subprocess.Popen(
            command(socket, *words),
            stdin=terminal.slave,
            stdout=terminal.slave,
            stderr=terminal.slave,
            env=os.environ | {"TERM": term, "COLUMNS": "80", "LINES": "24", "NO_COLOR": "1"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        try:
            yield process, terminal
        finally:
            process.kill()
            process.wait()
