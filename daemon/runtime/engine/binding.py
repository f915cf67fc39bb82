"""Loads llama-cpp-python's low-level module alone, and takes over the engine's log."""

import collections
import ctypes
import importlib
import importlib.util
import os
import re
import sys
import threading
from typing import Any

_ERROR_LEVEL = 4


def _import_low_level() -> Any:
    # A failed engine assertion would otherwise fork a debugger.
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")
    if "llama_cpp" in sys.modules:
        return importlib.import_module("llama_cpp.llama_cpp")
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None:
        raise ModuleNotFoundError("llama-cpp-python is not installed")
    # The package's __init__ imports numpy, 13 MiB that we never use, so it is registered but not run.
    sys.modules["llama_cpp"] = importlib.util.module_from_spec(spec)
    try:
        return importlib.import_module("llama_cpp.llama_cpp")
    finally:
        del sys.modules["llama_cpp"]


llama: Any = _import_low_level()


class _Log(threading.local):
    """The engine's lines can quote a client's text, so none is passed on. Loading reads its own here."""

    def __init__(self) -> None:
        self.sizes: collections.deque[str] = collections.deque(maxlen=64)
        self.errors: collections.deque[str] = collections.deque(maxlen=4)


engine_log = _Log()


def _collect(level: int, text: bytes, _: object) -> None:
    if level == _ERROR_LEVEL:
        engine_log.errors.append(text.decode(errors="replace").strip())
    elif b" MiB" in text:
        engine_log.sizes.append(text.decode(errors="replace"))


_log_callback = llama.llama_log_callback(_collect)
llama.llama_log_set(_log_callback, None)
llama.llama_backend_init()


def ggml_function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the tensor library, which the binding does not expose."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama._lib))


def engine_version() -> str:
    commit: bytes = ggml_function("ggml_commit", ctypes.c_char_p)()
    return f"{llama.llama_version().decode()} {commit.decode()}"


def build_features() -> set[str]:
    """The CPU features that this build of the engine uses."""
    return set(re.findall(r"(\w+) = 1", llama.llama_print_system_info().decode()))
