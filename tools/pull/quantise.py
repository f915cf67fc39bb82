"""Quantises a GGUF file with the engine."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.tools.ctl.exit_codes import failure

_TENSOR_LINE = re.compile(rb"\[\s*(\d+)/\s*(\d+)\]")


def quantise(source: Path, target: Path, quantisation: str, progress: Callable[[int, int], None]) -> None:
    last_line = b""

    def on_log(level: int, line: bytes, user_data: object) -> None:
        nonlocal last_line
        last_line = line
        if counts := _TENSOR_LINE.match(line):
            progress(int(counts[1]), int(counts[2]))

    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quantisation}")
    earlier = llama.llama_log_callback(), ctypes.c_void_p()
    llama.llama_log_get(*map(ctypes.byref, earlier))
    callback = llama.llama_log_callback(on_log)
    llama.llama_log_set(callback, ctypes.c_void_p())
    try:
        failed = llama.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)
        )
    finally:
        llama.llama_log_set(*earlier)
    if failed:
        raise failure(last_line.decode(errors="replace").strip())
