"""Which of the served files are chat models, embedding models and adapters."""

from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.storage.catalog import MOST_MODELS, Catalog
from llmuxd.daemon.storage.model_file import ModelFile, read_header

_HEADER_BYTES = 2048


class Kinds:
    def __init__(self, catalog: Catalog, workers: TextWorkers) -> None:
        self._catalog = catalog
        self._workers = workers
        self._known: dict[ModelFile, str] = {}

    async def of(self, file: ModelFile, origin: Origin) -> str:
        if kind := self._known.get(file):
            return kind
        kind = (await self._workers.run(origin, _HEADER_BYTES, read_header, file.path)).kind
        if len(self._known) >= MOST_MODELS:
            del self._known[next(iter(self._known))]
        self._known[file] = kind
        return kind

    async def files(self, kind: str, origin: Origin) -> list[ModelFile]:
        return [file for file in self._catalog.scan() if await self.of(file, origin) == kind]
