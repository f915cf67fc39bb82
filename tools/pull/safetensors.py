"""Reads tensors from safetensors files. That format's own library needs PyTorch for bfloat16."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.folder import Folder

Array = np.ndarray[Any, Any]

_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4"}  # NumPy has no bfloat16, so those are the bits
_MAX_HEADER_BYTES = 100 * MIB


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def map(self) -> Array:
        """Nothing is read until the array is used."""
        return np.memmap(self.path, _DTYPES[self.dtype], "r", self.offset, self.shape)


def to_float32(array: Array) -> Array:
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)


def read_tensors(folder: Folder) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in folder.weight_files():
        with folder.interpreting(file):
            shard = _read_header(folder.path(file))
        if repeated := shard.keys() & tensors.keys():
            raise bad_input(f"{min(repeated)} is in two files of {folder.title}: they are not of one model")
        tensors |= shard
    return tensors


def _read_header(path: Path) -> dict[str, StoredTensor]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise bad_input(f"{path} is only a Git LFS pointer: run `git lfs pull` in its folder")
        length = int.from_bytes(start, "little")
        if length > min(size - 8, _MAX_HEADER_BYTES):
            raise ValueError("it has no whole safetensors header")
        entries = json.loads(file.read(length))
    entries.pop("__metadata__", None)
    tensors = {}
    for name, entry in entries.items():
        dtype, shape, (begin, end) = entry["dtype"], tuple(entry["shape"]), entry["data_offsets"]
        if name.endswith(".position_ids"):  # older versions of transformers saved BERT's 0, 1, 2...
            continue
        if dtype not in _DTYPES:
            raise bad_input(f"tensor {name} is {dtype}; only {', '.join(_DTYPES)} weights can be converted")
        is_counted = all(isinstance(number, int) and number >= 0 for number in (begin, *shape))
        if not is_counted or end - begin != math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize:
            raise ValueError(f"the offsets of {name} do not match its shape")
        if 8 + length + end > size:
            raise ValueError(f"it has {size} bytes, but {name} ends at {8 + length + end}")
        tensors[name] = StoredTensor(path, 8 + length + begin, dtype, shape)
    return tensors
