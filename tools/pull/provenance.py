"""What a converted file was made from. It is written in the file, so that the two cannot part."""

import ctypes
import json
import os
from pathlib import Path
from typing import NamedTuple

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.protocol.limits import KIB

_KEY = "llmuxd.provenance"


class Provenance(NamedTuple):
    source: str  # a folder's absolute path, or a repository
    version: str  # a digest of the folder, or a commit
    quantisation: str

    def metadata(self) -> dict[str, str]:
        return {_KEY: json.dumps(self._asdict())}


def read_provenance(model: Path) -> Provenance | None:
    """None if it was not made from a folder, or cannot be read."""
    parameters = llama.llama_model_default_params()
    parameters.vocab_only = True
    if not (handle := llama.llama_model_load_from_file(os.fsencode(model), parameters)):
        return None
    value = ctypes.create_string_buffer(32 * KIB)
    llama.llama_model_meta_val_str(handle, _KEY.encode(), value, len(value))
    llama.llama_model_free(handle)
    try:
        return Provenance(**json.loads(value.value))
    except ValueError, TypeError:
        return None
