"""What every model's runtime uses: the engine thread's driver, the workers and the disk tier."""

import asyncio
from dataclasses import dataclass, field

from llmuxd.daemon.common.counters import Counters
from llmuxd.daemon.common.workers import TextWorkers, Worker
from llmuxd.daemon.config import Config
from llmuxd.daemon.runtime.kv.disk import DiskTier
from llmuxd.daemon.runtime.scheduler.block_allocator import OnFailure
from llmuxd.daemon.runtime.scheduler.driver import Driver


@dataclass(frozen=True)
class Shared:
    config: Config
    driver: Driver
    loader: Worker
    text_workers: TextWorkers
    disk: DiskTier | None
    counters: Counters
    on_kv_failure: OnFailure
    demand: asyncio.Event = field(default_factory=asyncio.Event)  # set when a request needs more than is open
