"""Turns a folder of Llama or dense Granite weights into an unquantised GGUF file, without PyTorch."""

import contextlib
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np

from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.pull.architecture import read_architecture
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.safetensors import Array, read_tensors, to_float32
from llmuxd.tools.pull.tensors import Tensors
from llmuxd.tools.pull.tokenizer import read_tokenizer

_CHECKED_ROWS = 1024


class Converter:
    """Making one checks all that can be checked without the weights."""

    def __init__(self, folder: Folder, common_tokens: int | None = None) -> None:
        folder.weight_files()  # first, since an adapter's folder lacks the other files too
        self._folder = folder
        self.architecture = read_architecture(folder)
        tokenizer = read_tokenizer(folder, self.architecture.vocab_size)
        self.tokenizer = tokenizer if common_tokens is None else tokenizer.cut(common_tokens)

    def fetch_weights(self) -> int:
        """Gives their bytes, which the unquantised file has about as many of."""
        return sum(self._folder.path(file).stat().st_size for file in self._folder.weight_files())

    def write(self, target: Path, metadata: dict[str, str], progress: Callable[[int, int], None]) -> None:
        """Calls `progress` with the tensors done and their total."""
        tensors = Tensors(self.architecture, read_tensors(self._folder))
        rows = [token.row for token in self.tokenizer.tokens]
        with contextlib.closing(gguf.GGUFWriter(target, self.architecture.engine_name)) as writer:
            for key, value in metadata.items():
                writer.add_string(key, value)
            self.architecture.write(writer)
            self.tokenizer.write(writer)
            # Two passes, since the header lists every tensor and only one should be in memory.
            total = 0
            for name, array in tensors.converted(rows):
                total += 1
                kind = gguf.GGMLQuantizationType.BF16 if array.dtype == np.uint16 else None
                writer.add_tensor_info(name, array.shape, array.dtype, array.nbytes, raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for done, (name, array) in enumerate(tensors.converted(rows), 1):
                _require_finite(name, array)
                writer.write_tensor_data(array)
                progress(done, total)


def _require_finite(name: str, array: Array) -> None:
    for start in range(0, len(array), _CHECKED_ROWS):
        if not np.isfinite(to_float32(array[start : start + _CHECKED_ROWS])).all():
            raise bad_input(f"the weights of {name} hold NaN or infinity: training diverged, or overflowed")
