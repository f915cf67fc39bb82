"""Vector arithmetic by the engine's tensor library, on the calling thread."""

import ctypes
import mmap
from array import array
from collections.abc import Buffer
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p

from llmuxd.daemon.memory.allocator import whole_pages
from llmuxd.daemon.runtime.engine.binding import ggml_function
from llmuxd.daemon.runtime.engine.tensors import data_address

type Floats = array[float]

_F32, _Q8_0 = 0, 8
_BLOCK_VALUES, _BLOCK_BYTES = 32, 34
_GRAPH_NODES = 4
_BOOKKEEPING_BYTES = 4096  # three tensors' headers, a graph and their alignment


class _Arena(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """The rest is the engine's own, with room for it to grow."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_void_p * 16))


_init = ggml_function("ggml_init", c_void_p, _Arena)
_free = ggml_function("ggml_free", None, c_void_p)
_new_tensor = ggml_function("ggml_new_tensor_2d", c_void_p, c_void_p, c_int, c_int64, c_int64)
_mul_mat = ggml_function("ggml_mul_mat", c_void_p, c_void_p, c_void_p, c_void_p)
_new_graph = ggml_function("ggml_new_graph_custom", c_void_p, c_void_p, c_size_t, c_bool)
_build_graph = ggml_function("ggml_build_forward_expand", None, c_void_p, c_void_p)
_plan = ggml_function("ggml_graph_plan", _Plan, c_void_p, c_int, c_void_p)
_compute = ggml_function("ggml_graph_compute", c_int, c_void_p, ctypes.POINTER(_Plan))
_quantize = ggml_function("quantize_row_q8_0_ref", None, c_void_p, c_void_p, c_int64)
_dequantize = ggml_function("dequantize_row_q8_0", None, c_void_p, c_void_p, c_int64)


def zeros(count: int) -> Floats:
    return array("f", bytes(4 * count))


def _whole_blocks(values: int) -> int:
    return values + -values % _BLOCK_VALUES


def packed_size(dimensions: int) -> int:
    return _whole_blocks(dimensions) // _BLOCK_VALUES * _BLOCK_BYTES


def pack(vector: Floats) -> bytes:
    """As Q8_0: about a byte a value, which moves a cosine by under a thousandth."""
    padded = vector + zeros(-len(vector) % _BLOCK_VALUES)
    packed = ctypes.create_string_buffer(packed_size(len(vector)))
    _quantize(padded.buffer_info()[0], packed, len(padded))
    return packed.raw


def unpack(packed: bytes, dimensions: int) -> Floats:
    if len(packed) != packed_size(dimensions):
        raise ValueError("not a vector of this size")
    vector = zeros(_whole_blocks(dimensions))
    _dequantize(packed, vector.buffer_info()[0], len(vector))
    return vector[:dimensions]


class Matrix:
    """Rows, at first of zeros, to multiply by a vector. One thread may use it at a time.

    It has pages of its own, so the kernel has them back as soon as it is dropped.
    """

    def __init__(self, rows: int, columns: int, *, is_packed: bool = False) -> None:
        self._rows = rows
        width = _whole_blocks(columns) if is_packed else columns
        self._row_bytes = packed_size(columns) if is_packed else 4 * columns
        size = whole_pages(rows * self._row_bytes + 4 * (width + rows) + _BOOKKEEPING_BYTES)
        memory = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))

        def view(tensor: int, length: int) -> memoryview:
            return memory[data_address(tensor) - base :][:length]

        context = _init(_Arena(size, base, False))
        matrix = _new_tensor(context, _Q8_0 if is_packed else _F32, width, rows)
        factor = _new_tensor(context, _F32, width, 1)
        product = _mul_mat(context, matrix, factor)
        self._graph = _new_graph(context, _GRAPH_NODES, False)
        _build_graph(self._graph, product)
        _free(context)  # the tensors and the graph stay, in our memory
        self._data = view(matrix, rows * self._row_bytes)
        self._factor = view(factor, 4 * columns).cast("f")
        self._product = view(product, 4 * rows)
        self._plan = _plan(self._graph, 1, None)
        self._work = ctypes.create_string_buffer(self._plan.work_size)
        self._plan.work_data = ctypes.addressof(self._work)
        self.weight: int = size + self._plan.work_size

    def set_rows(self, first: int, rows: Buffer) -> None:
        data, start = memoryview(rows).cast("B"), first * self._row_bytes
        self._data[start : start + len(data)] = data

    def set_column(self, index: int, column: Floats) -> None:
        """Not for a packed matrix."""
        self._data.cast("f")[index :: self._row_bytes // 4] = column

    def times(self, vector: Floats) -> Floats:
        self._factor[:] = vector
        _compute(self._graph, self._plan)
        product = array("f")
        product.frombytes(self._product)
        return product
