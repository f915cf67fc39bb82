"""The one task that opens and closes models: on demand, for `sleep`, when idle and when memory is scarce."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from llmuxd.board.headroom import Headroom
from llmuxd.daemon.common.events import EventLog
from llmuxd.daemon.memory.allocator import unmap_engine_code
from llmuxd.daemon.runtime.model_loader import ModelLoader
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models
from llmuxd.daemon.runtime.shared import Shared
from llmuxd.protocol.limits import GIB, MIB
from llmuxd.protocol.status import Sleep

log = logging.getLogger(__name__)

_CHECK_SECONDS, _LEAST_CHECK_SECONDS = 1.0, 0.05
_FASTEST_GROWTH = (
    GIB  # of a neighbour, in a second. With more than this to spare, memory is checked less often.
)
# While a request waits for a model, it looks again this often: a share of a swap, within bounds.
_RETRY_SHARE, _LEAST_RETRY_SECONDS = 0.05, 0.01
# Kernels also take lent memory to make room for page cache, so on a roomy machine it is lent only once it has
# been quiet. On a board it is lent at once: after this many times what taking it back cost, within bounds.
_LEND_FACTOR, _LEAST_LEND_SECONDS, _QUIET_SECONDS = 20, 0.5, 20.0
_ROOMY_FACTOR = 3  # of what the models hold, that a roomy machine has to spare
_MOST_PINNED_KV_BYTES = 48 * MIB  # more is worth the wear of writing it, so that it can be lent
_TOKENIZER_SECONDS = 5.0
# Loading from slow flash is itself reported as pressure, for about this long afterwards.
_OWN_PRESSURE_SECONDS = 30.0


class Residency:
    def __init__(
        self,
        models: Models,
        loader: ModelLoader,
        shared: Shared,
        headroom: Headroom,
        events: EventLog,
        on_sleep: Callable[[], object],
    ) -> None:
        self._on_sleep = on_sleep
        self._models = models
        self._loader = loader
        self._demand = shared.demand
        self._idle_sleep_seconds = (shared.config.idle_sleep_ms or math.inf) / 1000
        self._headroom = headroom
        self._events = events
        self._next_check = self._checked_at = 0.0
        self._cause = None if models.default.has_weights else "memory"
        self._sleeps = self._wakes = 0
        self._woke_at = -math.inf

    def describe(self) -> Sleep:
        return {
            "asleep": self._cause is not None,
            "held": bool(self._models.holders),
            "cause": self._cause,
            "sleeps": self._sleeps,
            "wakes": self._wakes,
        }

    def is_memory_scarce(self) -> bool:
        """It also brings the next check forward, if there is something to give back."""
        if (is_scarce := self._loader.spare_bytes() < 0) and self._models.resident:
            self._next_check = min(self._next_check, self._checked_at + _CHECK_SECONDS)
            self._demand.set()
        return is_scarce or self._loader.is_short

    async def run(self) -> None:
        while True:
            self._demand.clear()
            if await self._change_one():
                await asyncio.sleep(0)  # for those who were waiting to take hold of their model
                continue
            delay = self._delay()
            timer = None if delay is None else asyncio.get_running_loop().call_later(delay, self._demand.set)
            await self._demand.wait()
            if timer:
                timer.cancel()

    def _delay(self) -> float | None:
        """With no model in memory and nobody waiting, it does not poll."""
        models = self._models
        may_need_more = any(each.may_need_new_pool(job) for each in models.runtimes for job in each.turn_jobs)
        if models.waiters or may_need_more or self._loader.is_short:
            swap_seconds = max(runtime.swap_seconds for runtime in models.runtimes)
            is_slow = models.holders or self._cause == "memory"
            return _CHECK_SECONDS / 4 if is_slow else max(_LEAST_RETRY_SECONDS, _RETRY_SHARE * swap_seconds)
        return max(0.0, self._next_check - time.monotonic()) if models.resident else None

    async def _change_one(self) -> bool:
        if self._models.sleepers:
            await self._sleep("asked")
            sleepers, self._models.sleepers = self._models.sleepers, []
            for sleeper in sleepers:
                if not sleeper.done():
                    sleeper.set_result(None)
            return True
        if time.monotonic() >= self._next_check:
            delay = await self._check()
            self._checked_at = time.monotonic()
            self._next_check = self._checked_at + max(delay, _LEAST_CHECK_SECONDS)
        for shortfall in self._loader.shortfalls():
            if await self._loader.serve(shortfall):
                self._enter_or_leave_sleep(None)  # between two models, it is not asleep
                self._next_check = time.monotonic() + min(_CHECK_SECONDS, self._idle_sleep_seconds)
                return True
        # A model may have made way for one that then had no room, or failed to load.
        self._enter_or_leave_sleep("memory" if self._loader.is_short else "idle")
        return False

    async def _sleep(self, cause: str) -> None:
        for runtime in self._models.resident:
            await runtime.close()
        self._enter_or_leave_sleep(cause)

    async def _sleep_unless_needed(self) -> None:
        resident = self._models.resident
        for runtime in resident:
            await runtime.save_while_idle(self._is_wanted)
        if not (self._models.waiters or any(runtime.turn_jobs for runtime in resident)):
            await self._sleep("idle")

    def _is_wanted(self) -> bool:
        """Whether a request is waiting for this task."""
        return bool(self._models.sleepers or self._loader.shortfalls())

    def _enter_or_leave_sleep(self, cause: str | None) -> None:
        is_awake = any(runtime.has_weights for runtime in self._models.runtimes)
        if is_awake and self._cause:
            self._cause, self._wakes, self._woke_at = None, self._wakes + 1, time.monotonic()
            self._events.add("woke")
        elif cause and not (is_awake or self._cause):
            self._cause, self._sleeps = cause, self._sleeps + 1
            self._on_sleep()
            unmap_engine_code()
            self._events.add("slept", cause == "memory", cause=cause)
            if cause == "memory":
                log.warning("memory is scarce, so every model was unloaded")

    async def _check(self) -> float:
        """Gives back what is idle or needed elsewhere. Returns how long the next check can wait."""
        resident = self._models.resident
        if not resident:
            return math.inf
        idle_seconds = min(map(_idle_seconds, resident))
        has_settled = time.monotonic() - self._woke_at > _OWN_PRESSURE_SECONDS and idle_seconds > 0
        spare = self._loader.spare_bytes()
        if spare < 0 or (has_settled and self._headroom.is_thrashing()):
            await self._give_back(resident)
            return _CHECK_SECONDS
        if idle_seconds >= self._idle_sleep_seconds and not self._models.waiters:
            await self._sleep_unless_needed()
        is_tight = spare < _ROOMY_FACTOR * sum(lease.total for lease in self._models.plan.leases)
        delays = [await self._rest(runtime, is_tight) for runtime in self._models.resident]
        safe_seconds = max(_CHECK_SECONDS, spare / _FASTEST_GROWTH)
        return min(safe_seconds, self._idle_sleep_seconds - idle_seconds, *delays)

    async def _give_back(self, resident: list[ModelRuntime]) -> None:
        """First the pools, and at the next check the least needed model, for as long as memory is scarce."""
        if with_pools := [runtime for runtime in resident if runtime.pool_tokens]:
            for runtime in with_pools:
                # Saving KV can take a board seconds, and the kernel may need the weights sooner.
                await runtime.lend_weights()
                await runtime.close_pool()
                self._events.add("KV pool given back", True, model=runtime.name)
        else:
            await self._unload(max(resident, key=_idle_seconds), "memory")

    async def _unload(self, runtime: ModelRuntime, cause: str) -> None:
        await runtime.close()
        self._events.add("model unloaded", cause == "memory", model=runtime.name, reason=cause)
        self._enter_or_leave_sleep(cause)

    async def _rest(self, runtime: ModelRuntime, is_tight: bool) -> float:
        """Returns how soon it may have more to give."""
        idle_seconds = _idle_seconds(runtime)
        if not runtime.has_weights or runtime is not self._models.named(runtime.name):
            if idle_seconds > _TOKENIZER_SECONDS:
                await self._unload(runtime, "idle")
            return _CHECK_SECONDS
        # Reading ahead takes the weights back too.
        idle_seconds = min(idle_seconds, time.monotonic() - runtime.opened_at)
        soon = min(max(_LEND_FACTOR * runtime.take_back_seconds, _LEAST_LEND_SECONDS), _QUIET_SECONDS)
        if (wait := (soon if is_tight else _QUIET_SECONDS) - idle_seconds) > 0:
            return wait
        if runtime.scheduler.jobs or runtime.scheduler.admission.running:
            return _CHECK_SECONDS
        await runtime.lend_weights(trim_pool=is_tight)
        disk = runtime.cache.disk
        is_worth_saving = is_tight and runtime.pinned_kv_bytes > _MOST_PINNED_KV_BYTES
        if idle_seconds > _QUIET_SECONDS and is_worth_saving and disk and disk.state == "on":
            await runtime.lend_pool(self._is_wanted)
        return math.inf


def _idle_seconds(runtime: ModelRuntime) -> float:
    """Text work alone keeps a tokenizer in memory, but not weights."""
    if runtime.turn_jobs or runtime.tokenizing:
        return 0.0
    return time.monotonic() - (runtime.needed_at if runtime.has_weights else runtime.used_at)
