"""Reads bfloat16 tensors from a safetensors file. That format's own library needs PyTorch for them."""

import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llmuxd.tools.ctl.exit_codes import failure

Bfloat16 = NDArray[np.uint16]  # NumPy has no such type, so these are the bits


class Safetensors:
    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._data_start = file.tell()
        self._entries.pop("__metadata__", None)

    def names(self) -> list[str]:
        return list(self._entries)

    def map(self, name: str) -> Bfloat16:
        """Nothing is read until the array is used."""
        entry = self._entries[name]
        if entry["dtype"] != "BF16":
            raise failure(f"tensor {name} is {entry['dtype']}; only BF16 weights can be converted")
        offset = self._data_start + entry["data_offsets"][0]
        return np.memmap(self._path, np.dtype("<u2"), "r", offset, tuple(entry["shape"]))
