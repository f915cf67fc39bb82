"""The disk tier on the state directory, with its two threads. One serves every model."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Collection
from typing import Any

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.common.workers import Worker
from llmuxd.daemon.config import Config
from llmuxd.daemon.runtime.kv.block_files import BlockFiles
from llmuxd.daemon.runtime.kv.disk import DiskIo, DiskTier
from llmuxd.daemon.runtime.kv.io_queue import RunIo
from llmuxd.daemon.runtime.kv.owners import NOBODY, SYSTEM, Owner, OwnerKind, Payer
from llmuxd.daemon.runtime.kv.wear import WriteAllowance
from llmuxd.daemon.storage.kv_index import KvIndex
from llmuxd.daemon.storage.model_file import ModelFile
from llmuxd.daemon.storage.opening import Storage

log = logging.getLogger(__name__)

_ALLOWANCE = "kv_write_allowance"
_STALL_CHECK_SECONDS = 0.1


class KvStore:
    def __init__(
        self,
        config: Config,
        storage: Storage,
        served: Collection[ModelFile],
        default: tuple[ModelFile, bytes],
        on_io_done: Callable[[], None],
        on_error: Callable[[str], None],
    ) -> None:
        """`default` is the default model, with the fingerprint of its KV."""
        self._storage = storage
        self._on_io_done = on_io_done
        self._writer = Worker("kv-write")
        self._files = BlockFiles(storage.directory / "kv")
        self._index = KvIndex(storage.directory / "kv.json", served)
        self.disk: DiskTier | None = None
        try:
            if storage.is_ours and config.limits.kv_disk_bytes:
                self.disk = self._open(config, default, on_error)
            elif storage.is_ours:
                self._files.erase_all(but=())
        except OSError as error:
            log.warning(
                "KV will not be kept on disk: %s cannot be used: %s", storage.directory, error.strerror
            )

    def _open(
        self, config: Config, default: tuple[ModelFile, bytes], on_error: Callable[[str], None]
    ) -> DiskTier:
        storage = self._storage
        self._index.add(*default)
        io = DiskIo(self._files, self._on(Worker("kv-read")), self._on(self._writer))
        allowance = WriteAllowance(
            config.limits, storage.counters.get(_ALLOWANCE), time.monotonic, self._store_allowance
        )
        disk = DiskTier(io, allowance, time.monotonic, on_error)
        # The processes of an earlier run are not known, so each of its sessions stands for one.
        wanted = {
            Owner(OwnerKind.NAMED, each.id): Payer(Client(each.uid, -each.id)) for each in storage.records
        }
        if config.keep_system_prompts:
            wanted[SYSTEM] = NOBODY
        disk.open(config.limits.kv_disk_bytes, self._index.models, wanted)
        return disk

    def add_model(self, file: ModelFile, kv_fingerprint: bytes) -> None:
        """Blocks. If it fails, so will the model's first write, which is reported."""
        if self.disk is not None:
            self._index.add(file, kv_fingerprint)
            with contextlib.suppress(OSError):
                self._files.add_model(kv_fingerprint)

    async def drain(self) -> None:
        """Returns once writes and deletions are done, or the disk has stalled. It does them later."""
        if self.disk is not None and not self.disk.writes.stalled:
            drained = asyncio.ensure_future(self._writer.drain())
            while not (drained.done() or self.disk.writes.stalled):
                await asyncio.wait([drained], timeout=_STALL_CHECK_SECONDS)

    def _on(self, worker: Worker) -> RunIo:
        def run(work: Callable[[], Any], callback: Callable[[Any], None]) -> None:
            def finish(result: Any) -> None:
                callback(result)
                self._on_io_done()

            worker.then(work, finish)

        return run

    def _store_allowance(self, balance: int) -> None:
        # On the writer's thread, so that it is on disk before the writes that it pays for.
        self._writer.then(lambda: self._storage.counters.set(_ALLOWANCE, balance), lambda _: None)
