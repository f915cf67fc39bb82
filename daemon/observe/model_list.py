"""The `models` method: what can be told of each model without loading it."""

import asyncio
import contextlib
import os
import time

from llmuxd.daemon.common.origin import Client, Origin, Rank
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.conversation.operation import Result
from llmuxd.daemon.runtime.models import Models
from llmuxd.daemon.storage.model_file import NOT_WHOLE, ModelFile, is_whole
from llmuxd.protocol.status import ModelInfo

_DAEMON = Origin(Client(-1, 0), Rank.NORMAL)
# Checking a file takes a board about a second. Those that this leaves no time for wait for the next call.
_CHECK_SECONDS = 1.0


class ModelList:
    def __init__(self, models: Models, workers: TextWorkers) -> None:
        self._models = models
        self._workers = workers
        self._lock = asyncio.Lock()
        self._is_whole: dict[ModelFile, bool] = {}

    async def describe(self) -> Result:
        deadline = time.monotonic() + _CHECK_SECONDS
        async with self._lock:  # so that calls share one check of a file
            served = self._models.catalog.scan()
            self._is_whole = {file: whole for file, whole in self._is_whole.items() if file in served}
            return {
                "models": [await self._describe(file, aliases, deadline) for file, aliases in served.items()]
            }

    async def _describe(self, file: ModelFile, aliases: list[str], deadline: float) -> ModelInfo:
        models = self._models
        if not (file in self._is_whole or models.of_file(file)) and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                self._is_whole[file] = await self._workers.run(_DAEMON, None, is_whole, file.path)
        kind = await models.kinds.of(file, _DAEMON)
        refusal = None if kind == "adapter" else models.refusal(file)
        return {
            "name": file.name,
            "kind": kind,
            "loaded": any(file.name in each.loaded_names for each in models.runtimes),
            "aliases": aliases,
            "default": file.name == models.default.name,
            "bytes": file.size,
            "readable": os.access(file.path, os.R_OK),
            "problem": refusal if self._is_whole.get(file, True) else f"{file.name} {NOT_WHOLE}",
        }
