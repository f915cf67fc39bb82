import json
import subprocess
import sys
import unicodedata

import pytest

from llmuxd.daemon.common.escaping import harmless
from llmuxd.daemon.observe.console.formatting import duration, millis, size, table
from llmuxd.daemon.observe.console.views import board_report
from support.console_invariants import check_encoding


def test_no_control_character_survives_but_tab_and_newline():
    shown = harmless("".join(map(chr, range(0x10000))))
    assert {char for char in shown if unicodedata.category(char) in ("Cc", "Cs", "Zl", "Zp")} == {"\t", "\n"}
    assert "\u202e" not in shown


def test_ordinary_text_is_untouched_and_json_stays_json():
    assert harmless("温度 🌡️ 👩‍🔧 שלום\n") == "温度 🌡️ 👩‍🔧 שלום\n"
    assert json.loads(harmless('"\x7f\x9b"')) == "\x7f\x9b"


def test_a_cell_cannot_start_a_row_of_its_own():
    assert table([("a", "x\ny"), ("bbb", 1)]) == [r"a    x\ny", "bbb  1"]


@pytest.mark.parametrize("text", ["温" * 300, "x" * 81, " " * 200 + "x", "a\r\x1b[2J\x9b\ud800 " * 20])
def test_the_console_sends_80_columns_of_ascii(text):
    check_encoding(text)


def test_units():
    assert [size(n) for n in (0, 1536, 320 << 20, 2 << 30)] == ["0 B", "1.5 KiB", "320.0 MiB", "2.0 GiB"]
    assert [duration(s) for s in (59.9, 61, 3660, 90_000)] == ["59s", "1m01s", "1h01m", "1d01h"]
    assert [millis(ms) for ms in (0.123, 12.34, 123.4, 1234)] == ["0.12 ms", "12.3 ms", "123 ms", "1.23 s"]


def test_board_fields_are_shown_in_their_units():
    board = {"cma_bytes": 64 << 20, "temperature_c": 61.25, "throttled": False, "kernel_mem": None}
    assert board_report(board) == [
        "cma          64.0 MiB",
        "temperature  61.2 C",
        "throttled    no",
        "kernel mem   -",
    ]


def test_llmuxctl_starts_without_the_daemons_libraries():
    program = "import sys, llmuxd.tools.ctl.main, llmuxd.tools.ctl.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "llmuxd.daemon.observe.console.commands" in loaded
    assert not {"serial", "asyncio", "ctypes", "jinja2", "psutil", "llama_cpp"} & set(loaded)
