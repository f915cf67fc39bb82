"""A full-screen display on VT100 codes alone, since a board's Python often has no curses."""

import contextlib
import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from itertools import zip_longest

# The alternate screen, with no cursor and no wrapping.
ENTER = "\x1b[?1049h\x1b[?25l\x1b[?7l"
# The newline is for terminals with no alternate screen, where the last frame stays.
LEAVE = "\x1b[999;1H\n\x1b[?7h\x1b[?25h\x1b[?1049l"


class Screen:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._size: tuple[int, int] | None = None

    def show(self, lines: list[str]) -> None:
        """Sends only the lines that changed: a whole frame takes 2 s at 9600 baud."""
        update = ""
        if self._size != (size := terminal_size()):
            update, self._lines, self._size = "\x1b[2J", [], size
        for row, (old, new) in enumerate(zip_longest(self._lines, lines, fillvalue=""), 1):
            if old != new:
                update += f"\x1b[{row};1H\x1b[K{new}"
        self._lines = lines
        print(update, end="", flush=True)

    def wants_to_quit(self, within_s: float) -> bool:
        if not sys.stdin.isatty():
            time.sleep(within_s)
            return False
        if not select.select([sys.stdin], [], [], within_s)[0]:
            return False
        keys = os.read(sys.stdin.fileno(), 64)
        return not keys or b"q" in keys.lower()


def terminal_size() -> tuple[int, int]:
    """Columns and rows. A serial line reports none."""
    columns, rows = shutil.get_terminal_size()
    return columns or 80, rows or 24


@contextlib.contextmanager
def full_screen() -> Iterator[Screen]:
    with contextlib.ExitStack() as undo:
        # Neither being stopped nor being suspended may leave the shell without a cursor or an echo.
        undo.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        undo.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, signal.SIG_IGN))
        if sys.stdin.isatty():
            undo.callback(termios.tcsetattr, sys.stdin, termios.TCSADRAIN, termios.tcgetattr(sys.stdin))
            tty.setcbreak(sys.stdin)
        undo.callback(print, LEAVE, end="", flush=True)
        print(ENTER, end="")
        yield Screen()
