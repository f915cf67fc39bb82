"""Quantises a GGUF file with the engine, in a child process: that one long call cannot be interrupted."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.tools.ctl.children import python_command
from llmuxd.tools.ctl.exit_codes import failure

_TENSOR_LINE = re.compile(rb"\[\s*(\d+)/\s*(\d+)\]")


def quantise(source: Path, target: Path, quantisation: str, progress: Callable[[int, int], None]) -> None:
    program = python_command(f"from {__name__} import run_engine; sys.exit(run_engine(*sys.argv[1:]))")
    command = [*program, str(source), str(target), quantisation]
    line = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        try:
            for line in child.stdout or ():
                if counts := _TENSOR_LINE.match(line):
                    progress(int(counts[1]), int(counts[2]))
        except BaseException:
            child.kill()
            raise
    if child.returncode:
        cause = line.decode(errors="replace").strip()
        raise failure(
            f"cannot quantise to {target}: "
            f"{signal.strsignal(-child.returncode) if child.returncode < 0 else cause}"
        )


def run_engine(source: str, target: str, quantisation: str) -> int:
    """The child's side. It prints the engine's log."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that it ends with a parent that was killed

    def on_log(level: int, text: bytes, user_data: object) -> None:
        os.write(sys.stdout.fileno(), text)

    callback = llama.llama_log_callback(on_log)
    llama.llama_log_set(callback, None)
    parameters = llama.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quantisation}")
    return int(llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(parameters)))
