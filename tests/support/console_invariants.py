"""What must hold of the console's input and output, whatever arrives. Shared by tests and the fuzzer."""

import re

from llmuxd.daemon.observe.console.formatting import COLUMNS
from llmuxd.daemon.observe.console.line_editor import MAX_LINE_CHARS, RUB_OUT, LineEditor
from llmuxd.daemon.observe.console.serial_console import encode_lines


def check_line_editor(data):
    """A line is exactly what its echo left on the operator's screen."""
    editor, screen = LineEditor(), b""
    for byte in data:
        echo, line = editor.feed(byte)
        if line:
            assert line.text == ("" if echo.startswith(b"^C") else screen.decode())
            screen = b""
        elif RUB_OUT in echo:
            assert echo.count(RUB_OUT) <= len(screen)
            screen = screen[: -echo.count(RUB_OUT)]
        else:
            assert re.fullmatch(rb"[ -~]?", echo)
            screen += echo
        assert len(screen) <= MAX_LINE_CHARS


def check_plain(output):
    assert re.fullmatch(rb"([ -~]{0,%d}\r\n)*" % COLUMNS, output), output


def check_encoding(text):
    check_plain(encode_lines([text]))
