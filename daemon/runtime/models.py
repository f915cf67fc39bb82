"""The models as requests see them: found by name, and waited for until they are in memory.

It records what is wanted. `Residency` brings that about.
"""

import asyncio
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from llmuxd.daemon.common.errors import copy_of, wrong_kind
from llmuxd.daemon.common.origin import Origin, Rank
from llmuxd.daemon.memory.plan import MemoryPlan
from llmuxd.daemon.runtime.adapters import Adapters
from llmuxd.daemon.runtime.kinds import Kinds
from llmuxd.daemon.runtime.kv.owners import Owner
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.daemon.storage.catalog import Catalog
from llmuxd.daemon.storage.model_file import ModelFile
from llmuxd.protocol.errors import Code, LlmuxdError

_KEPT_UNLOADED = 2  # models, besides the default, whose rehearsal is remembered
_REFUSAL_SECONDS = 60.0
_MOST_REFUSALS = 16


class Need(Enum):
    TOKENIZER = auto()
    TURN = auto()  # it can begin with the tokenizer, but the weights are loaded with it
    WEIGHTS = auto()


@dataclass(eq=False)
class Waiter:
    file: ModelFile
    need: Need
    rank: Rank
    since: float = field(default_factory=time.monotonic)
    met: asyncio.Future[ModelRuntime] = field(default_factory=asyncio.Future)


class Models:
    def __init__(self, default: ModelRuntime, catalog: Catalog, shared: Shared) -> None:
        self.default = default
        self.catalog = catalog
        self._shared = shared
        self.kinds = Kinds(catalog, shared.text_workers)
        self.adapters = Adapters(catalog, self.kinds, shared.text_workers)
        self._base = default.blueprint.plan.with_leases()
        # A runtime lasts while it is in memory, was lately, or has a request that holds it.
        self._runtimes = weakref.WeakValueDictionary({default.blueprint.file: default})
        self._named = weakref.WeakValueDictionary({default.name: default})
        self._kept = [default]
        self._refusals: dict[ModelFile, tuple[float, LlmuxdError]] = {}
        self.waiters: list[Waiter] = []
        self.sleepers: list[asyncio.Future[None]] = []
        self.holders: set[object] = set()
        self.sleep_asked_at = float("-inf")
        self._stopped_by: LlmuxdError | None = None
        self.most_planned = default.blueprint.plan.total

    @property
    def runtimes(self) -> list[ModelRuntime]:
        return list(self._runtimes.values())

    @property
    def resident(self) -> list[ModelRuntime]:
        return [runtime for runtime in self._runtimes.values() if runtime.lease]

    @property
    def plan(self) -> MemoryPlan:
        return self._base.with_leases(
            *(runtime.lease for runtime in self._runtimes.values() if runtime.lease)
        )

    def of_file(self, file: ModelFile) -> ModelRuntime | None:
        return self._runtimes.get(file)

    def named(self, name: str | None) -> ModelRuntime | None:
        """The runtime that a name from `find` last meant. It reads no file."""
        return self.default if name is None else self._named.get(name)

    def _give_name(self, runtime: ModelRuntime) -> None:
        self._named[runtime.name] = runtime
        if runtime.name == self.default.name:
            self.default = runtime

    def find(self, name: str | None) -> ModelFile:
        """A model that is in memory goes on serving when its file is deleted, or replaced by a bad one."""
        file = self.catalog.find(name)
        if file and (runtime := self.of_file(file)):
            self._give_name(runtime)  # a link may have been turned back to an earlier version
            return file
        until, refusal = self._refusals.get(file, (0.0, None)) if file else (0.0, None)
        if file and time.monotonic() >= until:
            return file
        if (old := self.named(file.name if file else name)) and old.lease:
            return old.blueprint.file
        raise copy_of(refusal) if refusal else self.catalog.not_found(name)

    async def get(self, name: str | None, need: Need, rank: Rank) -> ModelRuntime:
        """Waits only if the model has never been rehearsed, or for `Need.WEIGHTS`."""
        file = self.find(name)
        if (runtime := self.of_file(file)) and (need is not Need.WEIGHTS or runtime.is_serving):
            return runtime
        try:
            return await self.wait_for(file, need, rank)
        except LlmuxdError:
            if self.find(name) == file:
                raise
        return await self.get(name, need, rank)

    async def require_kind(self, name: str | None, wanted: str, origin: Origin) -> None:
        """Before `get`, which may unload another model for it."""
        file = self.find(name)
        runtime = self.of_file(file)
        if (kind := runtime.blueprint.kind if runtime else await self.kinds.of(file, origin)) != wanted:
            raise wrong_kind(file.name, kind, wanted)

    async def run_text[T](
        self,
        runtime: ModelRuntime,
        need: Need,
        origin: Origin,
        size: int | None,
        work: Callable[..., T],
        *arguments: Any,
    ) -> T:
        """Does text work on a worker, with the tokenizer in memory. See `TextWorkers.run`."""
        while not runtime.can_tokenize:
            await self.wait_for(runtime.blueprint.file, need, origin.rank)
        with runtime.tokenizer(origin.rank):
            return await self._shared.text_workers.run(origin, size, work, *arguments)

    async def wait_for(self, file: ModelFile, need: Need, rank: Rank) -> ModelRuntime:
        if self._stopped_by:
            raise copy_of(self._stopped_by)
        self.waiters.append(waiter := Waiter(file, need, rank))
        self._shared.demand.set()
        try:
            return await waiter.met
        finally:
            self.waiters.remove(waiter)

    def keep(self, runtime: ModelRuntime) -> None:
        """For a runtime that has been opened."""
        if runtime.blueprint.file not in self._runtimes:
            self._runtimes[runtime.blueprint.file] = runtime
            self._refusals.pop(runtime.blueprint.file, None)
            self._give_name(runtime)
        others = [other for other in self._kept if other is not runtime]
        forgotten = [other for other in others if not other.lease][:-_KEPT_UNLOADED]
        self._kept = [*(other for other in others if other not in forgotten), runtime]

    def note_plan(self) -> None:
        self.most_planned = max(self.most_planned, self.plan.total)

    def remember_refusal(self, file: ModelFile, error: LlmuxdError) -> None:
        """A rehearsal can cost other models their pools, so an app that retries must not repeat it."""
        if len(self._refusals) >= _MOST_REFUSALS:
            del self._refusals[next(iter(self._refusals))]
        self._refusals[file] = (time.monotonic() + _REFUSAL_SECONDS, error)

    def refusal(self, file: ModelFile) -> str | None:
        """Why it was refused when it was last tried."""
        return self._refusals[file][1].message if file in self._refusals else None

    def forget_kv(self, owner: Owner) -> None:
        for runtime in self._runtimes.values():
            runtime.cache.forget(owner)
        if self._shared.disk is not None:
            self._shared.disk.release(owner)
        self._shared.driver.wake()

    def sleep(self, holder: object | None) -> asyncio.Future[None]:
        """Done once every model is closed. Turns then wait for as long as there is a holder."""
        if holder is not None:
            self.holders.add(holder)
        self.sleep_asked_at = time.monotonic()
        asleep: asyncio.Future[None] = asyncio.Future()
        self.sleepers.append(asleep)
        self._shared.demand.set()
        return asleep

    def end_hold(self, holder: object | None = None) -> None:
        """Ends one holder's hold, or all of them."""
        if holder is None or holder in self.holders:
            self.holders = set() if holder is None else self.holders - {holder}
            self.sleep_asked_at = float("-inf")
            self._shared.demand.set()

    def stop(self, error: LlmuxdError) -> None:
        self._stopped_by = error
        futures: list[asyncio.Future[Any]] = [*(waiter.met for waiter in self.waiters), *self.sleepers]
        for future in futures:
            if not future.done():
                future.set_exception(copy_of(error))


def too_little_memory(what: str, needed: int, available: int, retry_after_ms: int) -> LlmuxdError:
    message = f"{what} needs {needed >> 20} MiB, and other programs leave it {max(0, available) >> 20} MiB"
    return LlmuxdError(
        Code.OUT_OF_MEMORY, message, asked=needed, free=max(0, available), retry_after_ms=retry_after_ms
    )
