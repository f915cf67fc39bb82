"""Weights that are lent to the kernel come back bit for bit, whatever it took."""

import ctypes
import mmap
import random
import shutil
import zlib

import pytest

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.memory.allocator import advise
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.tensors import extent, weight_tensors
from llmuxd.daemon.runtime.engine.weights import Weights, locate_tensors
from llmuxd.tools.pull.catalog import RECIPES
from llmuxd.tools.pull.fetch import pull_recipe


@pytest.fixture
def load():
    opened = []

    def load(path):
        model = Model(path)
        weights = Weights(model, [path], locate_tensors([path]), mapped=False)
        opened.extend([model, weights])
        return weights, [extent(tensor) for _, tensor in weight_tensors(model.handle)]

    yield load
    for each in opened:
        each.close()


def checksums(extents):
    return [zlib.crc32(ctypes.string_at(each.start, len(each))) for each in extents]


def take_a_page(addresses, rng):
    page = rng.choice(addresses[2 * mmap.PAGESIZE : -2 * mmap.PAGESIZE]) // mmap.PAGESIZE * mmap.PAGESIZE
    advise(page, mmap.PAGESIZE, mmap.MADV_DONTNEED)


@pytest.mark.parametrize("name", ["smollm2", "smollm2-q4"])  # most CPUs repack the second
def test_what_the_kernel_took_is_read_again(load, name):
    weights, extents = load(pull_recipe(RECIPES[name]))
    before, rng = checksums(extents), random.Random(1)
    for pages in (0, 1, 20):
        weights.lend()
        for addresses in rng.sample([each for each in extents if len(each) > 100_000], pages):
            take_a_page(addresses, rng)
        weights.take_back()
        assert checksums(extents) == before
    assert weights.bytes_read_again


def test_a_deleted_file_still_serves_and_an_overwritten_one_does_not(load, smol_model, tmp_path):
    weights, extents = load(path := shutil.copy(smol_model, tmp_path / "model.gguf"))
    before, largest = checksums(extents), max(extents, key=len)
    with path.open("r+b") as file:
        path.unlink()
        weights.lend()
        take_a_page(largest, random.Random(1))
        weights.take_back()
        assert checksums(extents) == before
        file.write(b"other")
    weights.lend()
    take_a_page(largest, random.Random(2))
    with pytest.raises(StartupError, match="overwritten"):
        weights.take_back()
