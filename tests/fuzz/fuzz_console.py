"""Fuzzes the serial console's line reader.

PYTHONPATH=tests python tests/fuzz/fuzz_console.py -max_total_time=60
"""

import sys

import atheris

with atheris.instrument_imports(include=["llmuxd", "textwrap"]):
    from support.console_invariants import check_encoding, check_line_editor


def one_input(data):
    check_line_editor(data)
    check_encoding(data.decode(errors="surrogateescape"))


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
