import random

import pytest

from llmuxd.daemon.observe.console.line_editor import MAX_LINE_CHARS, Line, LineEditor
from support.console_invariants import check_line_editor


def lines(data):
    return [line for _, line in map(LineEditor().feed, data) if line]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        (b"kv\rmem\nboard\r\n\r\n", ["kv", "mem", "board", ""]),
        (b"kx\x08v\rkx\x7fv\r\x08\x08kv\r", ["kv", "kv", "kv"]),
        (b"junk\x15kv\r", ["kv"]),
        (b"close 5\x03kv\r", ["", "kv"]),
        (b"\x1b[A\x1bOP\x1b[1;5Ckv\x1b[3~\r", ["kv"]),
        (b"\x00\xff\xfekv\r", ["kv"]),
        (b"\x1bkv\r", ["kv"]),
        (b"\x1b[12\rkv\r", ["", "kv"]),
        (b"abort\t5\r", ["abort 5"]),
    ],
)
def test_what_is_typed_becomes_these_lines(typed, expected):
    assert lines(typed) == [Line(text) for text in expected]


def test_a_line_that_lost_its_end_is_marked_and_the_next_is_not():
    cut, whole = lines(b"close 1" + b" " * MAX_LINE_CHARS + b"2\rkv\r")
    assert cut.too_long
    assert whole == Line("kv")


@pytest.mark.parametrize(
    "alphabet", [bytes(range(256)), b"ab \r\n\x08\x1b[1\x15\x03", b"a" * 200 + b"\x08\r"]
)
def test_under_noise_a_line_is_what_the_screen_shows(alphabet):
    check_line_editor(random.Random(1).choices(alphabet, k=20_000))
