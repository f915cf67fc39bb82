"""What a model's next pool must hold: how many tokens at least, and which adapters. No I/O."""

import math
from dataclasses import replace

from llmuxd.daemon.memory.plan import Lease
from llmuxd.daemon.runtime.adapters import MOST_ADAPTERS, Adapter
from llmuxd.daemon.runtime.model_runtime import ModelRuntime, adapters_of
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.runtime.swapping import Demand, Resident, yields_at

_LEAST_REPLY_TOKENS = 128  # of room that is worth a new pool


def choose_pool(
    runtime: ModelRuntime, unserved: list[Job], room: int, free: int
) -> tuple[Lease, dict[bytes, Adapter]]:
    """It is larger than `room` if no job can be served. `free` is the part that no other model holds."""
    jobs = unserved
    lease = runtime.least_lease(jobs)
    if jobs and (lease.total > room or len(adapters_of(jobs)) > MOST_ADAPTERS):
        # One long turn must not keep the short ones waiting. Of those that fit, the most urgent goes first.
        leases = {job: runtime.least_lease([job], _LEAST_REPLY_TOKENS) for job in jobs}
        first = min(jobs, key=lambda job: (max(room, leases[job].total), job.rank, _waiting_since(job)))
        jobs, lease = [first], leases[first]
    adapters = adapters_of(jobs)

    # Those that other turns need may take another model's place. Idle ones stay only in memory that is free.
    for job in runtime.turn_jobs:
        if job not in jobs and job.key.adapter not in adapters and len(adapters) < MOST_ADAPTERS:
            wider = runtime.least_lease([*jobs, job], _LEAST_REPLY_TOKENS)
            if job.adapter and wider.total <= room:
                jobs, lease, adapters = [*jobs, job], wider, adapters | adapters_of([job])
    for digest, adapter in reversed(runtime.adapters.items()):
        wider = replace(lease, adapter_bytes=lease.adapter_bytes + adapter.size)
        if digest not in adapters and len(adapters) < MOST_ADAPTERS and wider.total <= free:
            lease, adapters = wider, {digest: adapter} | adapters
    return lease, adapters


def _waiting_since(job: Job) -> float:
    return max(job.arrived, job.adapter.unloaded_at) if job.adapter else job.arrived


def adapters_yield_at(runtime: ModelRuntime, adapters: dict[bytes, Adapter], rival: Demand) -> float:
    """Adapters that do not fit together take turns, as models do."""
    loaded = runtime.adapters.keys() if runtime.pool_tokens else set()
    ousted = [job for job in runtime.turn_jobs if job.key.adapter in loaded - adapters.keys()]
    if not ousted:
        return -math.inf
    work = Demand(min(job.rank for job in ousted), min(job.arrived for job in ousted))
    return yields_at(
        Resident(runtime.opened_at, runtime.used_at, runtime.used_by, work), rival, runtime.swap_seconds
    )
