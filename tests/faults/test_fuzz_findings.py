"""The fuzzers' invariants, on what they have found and on the edges that they steer towards."""

import itertools

import pytest

from support.input_invariants import SIGNATURES, StoredBlock, check_codec, check_request


@pytest.mark.parametrize(
    "ending", ["0-32.system", "0-32.7", "032-64.system", "0-032.7", "0-32.07", "0-32.temp"]
)
def test_start_up_keeps_no_block_file_that_it_cannot_name(tmp_path, ending):
    StoredBlock(tmp_path).check_stray_file(f"{'ab' * 16}-{ending}")


def test_no_flipped_bit_or_cut_in_a_block_goes_unseen(tmp_path):
    block = StoredBlock(tmp_path)
    for offset in range(80):
        block.check_damage(bytes(offset) + bytes([1 << offset % 8]), length=80, slot_bytes=64)
    for length in range(100):
        block.check_damage(b"", length, slot_bytes=64)


def test_every_parameter_takes_or_refuses_every_type():
    values = [None, True, 0, -1, 2**64 - 1, float("nan"), "", "x" * 5000, b"user", [], [{}], {b"key": 1}]
    for method, signature in SIGNATURES.items():
        for name, value in itertools.product([*signature.checks, "x" * 5000], values):
            check_request(method, {name: value})


def test_any_byte_in_place_of_a_parameter_decodes_alike_whole_or_in_pieces():
    for byte in range(256):
        check_codec(b"\x94\x00\x01\xa5hello\x91\x81\xa1a" + bytes([byte]) + bytes(20), piece_bytes=3)
