"""Where in memory the engine has put weights and KV. Only two of its C++ functions tell."""

import ctypes
from collections.abc import Iterable
from typing import Any

from llmuxd.daemon.runtime.engine.binding import ggml_function

_ADDRESS = ctypes.c_void_p


class _Vector(ctypes.Structure):
    """A std::vector."""

    _fields_ = (("begin", _ADDRESS), ("end", _ADDRESS), ("capacity", _ADDRESS))

    def items(self, item_type: Any) -> list[Any]:
        count = ((self.end or 0) - (self.begin or 0)) // ctypes.sizeof(item_type)
        return list((item_type * count).from_address(self.begin)) if count else []


class _NamedTensor(ctypes.Structure):
    """A std::pair of libstdc++'s string and a tensor."""

    _fields_ = (
        ("text", _ADDRESS),
        ("size", ctypes.c_size_t),
        ("local", ctypes.c_char * 16),
        ("tensor", _ADDRESS),
    )


class _TensorHead(ctypes.Structure):
    _fields_ = (("type", ctypes.c_int), ("buffer", _ADDRESS))


_model_tensors = ggml_function(
    "_Z29llama_internal_get_tensor_mapB5cxx11PK11llama_model", ctypes.POINTER(_Vector), _ADDRESS
)
_memory_tensors = ggml_function("_Z24llama_memory_get_tensorsP14llama_memory_i", _Vector, _ADDRESS)
_operator_delete = ggml_function("_ZdlPv", None, _ADDRESS)
_buffer_base = ggml_function("ggml_backend_buffer_get_base", _ADDRESS, _ADDRESS)
_buffer_size = ggml_function("ggml_backend_buffer_get_size", ctypes.c_size_t, _ADDRESS)
_buffer_is_plain = ggml_function("ggml_backend_buffer_is_host", ctypes.c_bool, _ADDRESS)
_allocated_size = ggml_function("ggml_backend_buffer_get_alloc_size", ctypes.c_size_t, _ADDRESS, _ADDRESS)
data_address = ggml_function("ggml_get_data", _ADDRESS, _ADDRESS)


def weight_tensors(model: Any) -> list[tuple[bytes, int]]:
    """With their names. A tied embedding can be there twice."""
    entries = _model_tensors(model).contents.items(_NamedTensor)
    return [(ctypes.string_at(entry.text, entry.size), entry.tensor) for entry in entries]


def is_repacked(tensor: int) -> bool:
    return not _buffer_is_plain(_TensorHead.from_address(tensor).buffer)


def extent(tensor: int) -> range:
    """The addresses of its data. A repacked one can take more than it does in the file."""
    start = data_address(tensor)
    return range(start, start + _allocated_size(_TensorHead.from_address(tensor).buffer, tensor))


def kv_tensors(memory: Any) -> list[int]:
    """None are found while the cache is empty."""
    vector = _memory_tensors(memory)
    tensors: list[int] = vector.items(_ADDRESS)
    _operator_delete(vector.begin)
    return tensors


def buffers_of(tensors: Iterable[int]) -> list[range]:
    """The addresses of the allocations that hold these tensors."""
    buffers = {_TensorHead.from_address(tensor).buffer for tensor in tensors} - {None}
    return [range(base, base + _buffer_size(each)) for each in buffers if (base := _buffer_base(each))]
