"""Opens what the state directory holds. The daemon serves without any part that cannot be used."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.common.workers import Worker
from llmuxd.daemon.config import Config, state_directory
from llmuxd.daemon.runtime.engine.binding import engine_version
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.block_files import BlockFiles
from llmuxd.daemon.runtime.kv.disk import DiskIo, DiskTier
from llmuxd.daemon.runtime.kv.io_queue import RunIo
from llmuxd.daemon.runtime.kv.owners import NOBODY, SYSTEM, Owner, OwnerKind, Payer
from llmuxd.daemon.runtime.kv.spans import digest
from llmuxd.daemon.runtime.kv.wear import WriteAllowance
from llmuxd.daemon.runtime.loading import Loaded
from llmuxd.daemon.storage.ids import SessionIds
from llmuxd.daemon.storage.state_dir import StoredCounters, lock_state_dir
from llmuxd.daemon.storage.transcripts import Record, TranscriptStore

log = logging.getLogger(__name__)

_ALLOWANCE = "kv_write_allowance"
_STALL_CHECK_SECONDS = 0.1


class BlockWriter(Worker):
    def __init__(self, is_stalled: Callable[[], bool]) -> None:
        super().__init__("kv-write")
        self._is_stalled = is_stalled

    async def drain(self) -> None:
        """Gives up on a stalled disk. What is queued is still done once it answers."""
        if self._is_stalled():
            return
        drained = asyncio.ensure_future(super().drain())
        while not (drained.done() or self._is_stalled()):
            await asyncio.wait([drained], timeout=_STALL_CHECK_SECONDS)


class Storage:
    def __init__(self, config: Config, loaded: Loaded) -> None:
        self.directory = state_directory(config)
        self.transcripts = TranscriptStore(self.directory / "sessions.db", loaded.fingerprint)
        self.records: list[Record] = []
        self.block_writer = BlockWriter(lambda: self.disk is not None and self.disk.writes.stalled)
        self.on_io_done: Callable[[], None] = lambda: None
        try:
            lock_state_dir(self.directory)
            self.records = self.transcripts.open()
            is_ours = not self.transcripts.is_newer
        except OSError as error:
            self.transcripts.problem = f"{self.directory} cannot be used: {error.strerror}"
            is_ours = False
        if self.transcripts.problem:
            log.warning("named sessions are unavailable: %s", self.transcripts.problem)
        self._counters = StoredCounters(self.directory, writable=is_ours)
        self.ids = SessionIds(self._counters, max((record.id for record in self.records), default=0))
        layout = f"{loaded.shape.kv_type} {config.block_tokens} {engine_version()}"
        layout += loaded.model.kv_variant(loaded.shape.cells)
        self.kv_fingerprint = digest(loaded.fingerprint + layout.encode())
        self.disk: DiskTier | None = self._open_disk(config, loaded) if is_ours else None

    def _open_disk(self, config: Config, loaded: Loaded) -> DiskTier | None:
        files = BlockFiles(self.directory / "kv", self.kv_fingerprint)
        try:
            if not loaded.plan.staging_slots:
                files.erase_all()
                return None
            arena = Arena(loaded.plan.staging_slots, loaded.plan.block_bytes)
            io = DiskIo(files, arena, self._on(Worker("kv-read")), self._on(self.block_writer))
            allowance = WriteAllowance(
                config.limits, self._counters.get(_ALLOWANCE), time.monotonic, self._store_allowance
            )
            disk = DiskTier(io, allowance, time.monotonic)
            # The processes of an earlier run are not known, so each of its sessions stands for one.
            wanted = {
                Owner(OwnerKind.NAMED, each.id): Payer(Client(each.uid, -each.id)) for each in self.records
            }
            if config.keep_system_prompts:
                wanted[SYSTEM] = NOBODY
            disk.open(config.limits.kv_disk_bytes, wanted)
        except OSError as error:
            log.warning("KV will not be kept on disk: %s cannot be used: %s", self.directory, error.strerror)
            return None
        return disk

    def _on(self, worker: Worker) -> RunIo:
        def run(work: Callable[[], Any], callback: Callable[[Any], None]) -> None:
            def finish(result: Any) -> None:
                callback(result)
                self.on_io_done()

            worker.then(work, finish)

        return run

    def _store_allowance(self, balance: int) -> None:
        # On the writer's thread, so that it is on disk before the writes that it pays for.
        self.block_writer.then(lambda: self._counters.set(_ALLOWANCE, balance), lambda _: None)
