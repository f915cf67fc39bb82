"""Fuzzes the reader of stored KV blocks: their contents, and the names that start-up finds.

PYTHONPATH=tests python tests/fuzz/fuzz_blocks.py -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llmuxd.daemon.runtime.kv"]):
    from support.input_invariants import StoredBlock

NAME_PARTS = ["", "0", "1", "32", "032", "999999999", "9" * 17, "-1", "٣", "system", "temp", "\n", "\udcff"]


def try_on(block, data):
    source = atheris.FuzzedDataProvider(data)
    if source.ConsumeBool():
        start, end, owner = (source.PickValueInList(NAME_PARTS) for _ in range(3))
        block.check_stray_file(f"{source.ConsumeBytes(16).hex()}-{start}-{end}.{owner}")
    else:
        length, slot_bytes = source.ConsumeIntInRange(0, 128), source.ConsumeIntInRange(1, 128)
        block.check_damage(
            bytes(source.ConsumeIntInRange(0, 128)) + source.ConsumeBytes(128), length, slot_bytes
        )


def one_input(data):
    # One for each input, since libFuzzer exits without unwinding.
    with tempfile.TemporaryDirectory(prefix="llmuxd-fuzz-") as directory:
        try_on(StoredBlock(Path(directory)), data)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
