"""LoRA adapters as requests see them: found by name, and checked against a model before any is loaded."""

import math
import re
from typing import Any

from llmuxd.daemon.common.errors import StartupError, invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.workers import TextWorkers
from llmuxd.daemon.memory.plan import POOL_STEP
from llmuxd.daemon.runtime.engine.lora import Lora
from llmuxd.daemon.runtime.engine.model import fingerprint
from llmuxd.daemon.runtime.kinds import Kinds
from llmuxd.daemon.runtime.loading import Blueprint
from llmuxd.daemon.storage.adapter_file import read_adapter
from llmuxd.daemon.storage.catalog import Catalog
from llmuxd.daemon.storage.model_file import ModelFile
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.limits import KIB, MIB

MOST_ADAPTERS = 16  # that are remembered, or loaded on one model
_TENSOR_BYTES = 4 * KIB  # for its description, and its nodes in the engine's graphs
_QUANTISATION = r"(i?q\d.*|b?f16|f32)?"


class Adapter:
    """One version of an adapter's file. It blocks while it is made."""

    def __init__(self, file: ModelFile) -> None:
        header = read_adapter(file.path)
        self.file = file
        self.name = file.name
        self.digest = fingerprint(file.path)
        self.size = file.size + _TENSOR_BYTES * header.tensor_count
        self.model: str | None = header.model
        self.system: str | None = header.system
        self.tools: list[dict[str, Any]] | None = header.tools
        self._base = header.base
        self._misfits: dict[bytes, str] = {}  # why the engine refused it, by the model's fingerprint
        self._has_diverged = False
        self.unloaded_at = -math.inf

    def condemn(self) -> LlmuxdError:
        """It is refused until its file changes, since each such step costs every app its KV."""
        self._has_diverged = True
        return invalid(
            "adapter", f"{self.name} gives values that are not numbers; its tuning may have diverged"
        )

    def require_base(self, blueprint: Blueprint) -> None:
        if self._has_diverged:
            raise self.condemn()
        name = blueprint.file.name
        if self._base and not self._is_for(blueprint):
            raise invalid("adapter", f"{self.name} was made for {self._base[:128]}, and not for {name}")
        if problem := self._misfits.get(blueprint.fingerprint):
            raise invalid("adapter", problem)
        if blueprint.most_pool_tokens(self.size) < POOL_STEP:
            message = (
                f"the adapter {self.name} takes {self.size / MIB:.0f} MiB, "
                f"which do not fit beside {name} in {blueprint.plan.budget // MIB} MiB"
            )
            raise LlmuxdError(Code.OUT_OF_MEMORY, message, parameter="adapter")

    def _is_for(self, blueprint: Blueprint) -> bool:
        # Some publishers' files have the name of a training run inside, and the model's only outside.
        base = _letters(self._base or "")
        is_in_file_name = re.fullmatch(re.escape(base) + _QUANTISATION, _letters(blueprint.file.name))
        return base == _letters(blueprint.model.name) or is_in_file_name is not None

    def load(self, blueprint: Blueprint) -> Lora:
        """Blocks."""
        try:
            if self.file.current() != self.file and fingerprint(self.file.path) != self.digest:
                message = f"the adapter {self.name} was replaced while this request waited for it"
                raise LlmuxdError(Code.BUSY, message, retry_after_ms=0)
            return Lora(blueprint.model, self.file.path)
        except OSError as error:
            message = f"the adapter {self.name} cannot be read: {error.strerror}"
            raise LlmuxdError(Code.NOT_FOUND, message, parameter="adapter") from None
        except StartupError as error:
            # Each try costs the model its pool, so an app that retries must not repeat it.
            problem = f"{self.name} does not suit the model {blueprint.file.name}: {error}"
            self._misfits[blueprint.fingerprint] = problem
            raise invalid("adapter", problem) from None


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


class Adapters:
    def __init__(self, catalog: Catalog, kinds: Kinds, workers: TextWorkers) -> None:
        self._catalog = catalog
        self._kinds = kinds
        self._workers = workers
        self._known: dict[ModelFile, Adapter] = {}  # the latest last

    async def get(self, name: str, origin: Origin) -> Adapter:
        if not (file := self._catalog.find(name)):
            known = [each.name for each in await self._kinds.files("adapter", origin)]
            others = f"the adapters are {', '.join(known)}" if known else "`llmuxctl tune` makes one"
            message = f"there is no adapter {name!r}; {others}"
            raise LlmuxdError(Code.NOT_FOUND, message, parameter="adapter", known=known)
        adapter = self._known.get(file) or await self._read(file, origin)
        self._known[file] = adapter = self._known.pop(file, adapter)
        if len(self._known) > MOST_ADAPTERS:
            del self._known[next(iter(self._known))]
        return adapter

    def named(self, name: str) -> Adapter | None:
        """What the name meant when it was last asked for. It reads no file."""
        return next((each for each in reversed(self._known.values()) if each.name == name), None)

    async def _read(self, file: ModelFile, origin: Origin) -> Adapter:
        try:
            return await self._workers.run(origin, None, Adapter, file)
        except ValueError as error:
            raise invalid("adapter", f"{file.name} {error}") from None
        except OSError as error:
            raise invalid("adapter", f"{file.name} cannot be read: {error.strerror}") from None
