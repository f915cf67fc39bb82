"""Writes a GGUF file with one tensor in memory at a time."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.safetensors import Array, to_float32

type Progress = Callable[[int, int], None]  # the tensors done, and their total

_CHECKED_ROWS = 1024


@contextlib.contextmanager
def open_writer(target: Path, architecture: str, metadata: Mapping[str, str]) -> Iterator[gguf.GGUFWriter]:
    with contextlib.closing(gguf.GGUFWriter(target, architecture)) as writer:
        for key, value in metadata.items():
            # `add_string` would leave out an empty one.
            writer.add_key_value(key, value, gguf.GGUFValueType.STRING)
        yield writer


def write_tensors(
    writer: gguf.GGUFWriter,
    tensors: Callable[[], Iterable[tuple[str, Array]]],
    progress: Progress = lambda done, total: None,
) -> None:
    """Ends the file. It goes through `tensors` twice, since the header lists them all."""
    total = 0
    for name, array in tensors():
        total += 1
        kind = gguf.GGMLQuantizationType.BF16 if array.dtype == np.uint16 else None
        writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for done, (name, array) in enumerate(tensors(), 1):
        _require_finite(name, array)
        writer.write_tensor_data(array)
        progress(done, total)


def _require_finite(name: str, array: Array) -> None:
    for start in range(0, len(array), _CHECKED_ROWS):
        if not np.isfinite(to_float32(array[start : start + _CHECKED_ROWS])).all():
            raise bad_input(f"the weights of {name} hold NaN or infinity: training diverged, or overflowed")
