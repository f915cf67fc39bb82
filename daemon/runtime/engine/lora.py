"""A LoRA adapter's weights in memory. They belong to one loaded model, and are freed before it."""

import os
from pathlib import Path
from typing import Any

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.binding import engine_log, llama
from llmuxd.daemon.runtime.engine.model import Model


class Lora:
    def __init__(self, model: Model, path: Path) -> None:
        engine_log.errors.clear()
        self.handle: Any = llama.llama_adapter_lora_init(model.handle, os.fsencode(path))
        if not self.handle:
            errors = engine_log.errors
            raise StartupError(errors[0].rpartition("lora adapter: ")[2] if errors else "it is unreadable")

    def close(self) -> None:
        llama.llama_adapter_lora_free(self.handle)
