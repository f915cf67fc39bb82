"""The daemon, with the start and end of every call to the engine's decoder and sampler written to a file."""

import struct
import time
from collections.abc import Callable
from typing import Any, BinaryIO

INTERVAL = struct.Struct("dd")


def _timed(function: Callable[..., Any], record: BinaryIO) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        started = time.monotonic()
        result = function(*arguments)
        record.write(INTERVAL.pack(started, time.monotonic()))
        return result

    return call


def run(record_path: str) -> None:
    from llmuxd.daemon.main import main
    from llmuxd.daemon.runtime.engine.binding import llama

    with open(record_path, "wb", buffering=0) as record:
        llama.llama_decode = _timed(llama.llama_decode, record)
        llama.llama_sampler_sample = _timed(llama.llama_sampler_sample, record)
        main()
