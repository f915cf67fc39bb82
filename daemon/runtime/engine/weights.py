"""A loaded model's weights: lent to the kernel while idle, and read again in place where it took them."""

import ctypes
import os
from pathlib import Path

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.memory.allocator import move_to_huge_pages, return_free_pages
from llmuxd.daemon.memory.lending import LendableMemory
from llmuxd.daemon.runtime.engine.binding import ggml_function
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.tensors import buffers_of, extent, is_repacked, weight_tensors

# For each tensor's name: which of the model's files holds it, and where.
Locations = dict[bytes, tuple[int, int]]

_ADDRESS, _SIZE, _INDEX = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64


class _OpenOptions(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", _ADDRESS))


_open = ggml_function("gguf_init_from_file", _ADDRESS, ctypes.c_char_p, _OpenOptions)
_free = ggml_function("gguf_free", None, _ADDRESS)
_data_offset = ggml_function("gguf_get_data_offset", _SIZE, _ADDRESS)
_tensor_count = ggml_function("gguf_get_n_tensors", _INDEX, _ADDRESS)
_tensor_name = ggml_function("gguf_get_tensor_name", ctypes.c_char_p, _ADDRESS, _INDEX)
_tensor_offset = ggml_function("gguf_get_tensor_offset", _SIZE, _ADDRESS, _INDEX)
_stored_size = ggml_function("ggml_nbytes", _SIZE, _ADDRESS)
_repack = ggml_function("ggml_backend_tensor_set", None, _ADDRESS, ctypes.c_char_p, _SIZE, _SIZE)


def locate_tensors(files: list[Path]) -> Locations:
    """A damaged file adds none, and is left for the load to describe."""
    locations = {}
    for number, path in enumerate(files):
        if header := _open(os.fsencode(path), _OpenOptions(True, None)):
            for index in range(_tensor_count(header)):
                locations[_tensor_name(header, index)] = (
                    number,
                    _data_offset(header) + _tensor_offset(header, index),
                )
            _free(header)
    return locations


class Weights:
    """Its methods block. The files stay open, so that deleting or replacing them does no harm."""

    def __init__(self, model: Model, files: list[Path], locations: Locations, mapped: bool) -> None:
        self.is_mapped = mapped
        self._tensors = [] if mapped else weight_tensors(model.handle)
        self._locations = locations
        self._buffers = buffers_of(tensor for _, tensor in self._tensors)
        move_to_huge_pages(self._buffers)
        is_readable = all(name in locations for name, _ in self._tensors)
        self.memory = LendableMemory(self._buffers if is_readable else [])
        self._sample = self.memory.sample()
        self._files = [path.open("rb") for path in files]
        self._modified = self._modification_times()
        self.bytes_read_again = 0

    def _modification_times(self) -> list[int]:
        return [os.fstat(file.fileno()).st_mtime_ns for file in self._files]

    def lend(self) -> None:
        # The kernel splits huge pages that it tries to take and finds in use again.
        move_to_huge_pages(self._buffers)
        self.memory.lend()

    def take_back(self) -> None:
        """Raises StartupError or OSError if what was lost cannot be read again."""
        if not (lost := self.memory.take_back()):
            return
        damaged = [entry for entry in self._tensors if _overlaps(extent(entry[1]), lost)]
        if any(is_repacked(tensor) for _, tensor in damaged):
            # Repacking holds a tensor twice. Begun with nothing else in memory, that stays within the budget.
            self.memory.drop()
            damaged = sorted(self._tensors, key=lambda entry: -_stored_size(entry[1]))
        for name, tensor in damaged:
            self._read(tensor, *self._locations[name])
        return_free_pages()
        if self._modification_times() != self._modified or self.memory.sample() != self._sample:
            raise StartupError("the model's file was overwritten while it was loaded")

    def _read(self, tensor: int, number: int, offset: int) -> None:
        file, size = self._files[number], _stored_size(tensor)
        file.seek(offset)
        if is_repacked(tensor):
            _repack(tensor, file.read(size).ljust(size, b"\0"), 0, size)
        else:
            file.readinto((ctypes.c_char * size).from_address(extent(tensor).start))
        self.bytes_read_again += size

    def close(self) -> None:
        for file in self._files:
            file.close()


def _overlaps(addresses: range, others: list[range]) -> bool:
    return any(other.start < addresses.stop and addresses.start < other.stop for other in others)
