"""Fuzzes the wire's decoder.

PYTHONPATH=tests python tests/fuzz/fuzz_codec.py -max_total_time=60
"""

import sys

import atheris

with atheris.instrument_imports(include=["llmuxd.protocol"]):
    from support.input_invariants import check_codec

# Starts that lead past the first checks: a request up to its parameters, a response, a notification.
OPENINGS = (b"", b"\x94\x00\x01\xa5hello\x91", b"\x94\x01\x01\x93\xa1a\xa1b", b"\x93\x02\xa1a")


def one_input(data):
    if data:
        piece_bytes, opening = divmod(data[0], len(OPENINGS))
        check_codec(OPENINGS[opening] + data[1:], 1 + piece_bytes)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
