"""Brings a run of stored blocks back into a lane, reading ahead of the engine."""

import functools
from collections import deque
from dataclasses import dataclass

from llmuxd.daemon.runtime.engine.step import Load
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.disk import DiskTier, StoredBlock
from llmuxd.daemon.runtime.kv.io_queue import IoQueue


@dataclass(slots=True, eq=False)
class BlockRead:
    block: StoredBlock
    slot: memoryview
    size: int | None = None  # None while the read is under way, 0 if it failed
    load: Load | None = None


class Restore:
    def __init__(self, disk: DiskTier, arena: Arena, blocks: list[StoredBlock]) -> None:
        """Takes as many of `blocks` as follow each other without a gap."""
        self._disk = disk
        self._arena = arena
        self._unread = deque(blocks[:1])
        for block in blocks[1:]:
            if block.span.start != self._unread[-1].span.end:
                break
            self._unread.append(block)
        self._end = self._unread[-1].span.end
        self._reads: deque[BlockRead] = deque()

    @property
    def finished(self) -> bool:
        return not (self._unread or self._reads)

    @property
    def tokens_left(self) -> int:
        return self._end - (self._reads[0].block if self._reads else self._unread[0]).span.start

    @property
    def awaited(self) -> IoQueue:
        """The thread that the next block is waiting for. It may still be on its way to the disk."""
        return self._disk.writes if not self._reads and self._unread[0].changes else self._disk.reads

    def read_more(self) -> None:
        while self._unread:
            block = self._unread[0]
            if block not in self._disk:
                self._unread.clear()
            elif not block.changes and (slot := self._arena.take("read")) is not None:
                read = BlockRead(self._unread.popleft(), slot)
                self._reads.append(read)
                work = functools.partial(self._disk.files.read, block.name, block.span.key, slot)
                self._disk.reads.submit(
                    work, functools.partial(self._on_read, read, block.name), is_block=True
                )
            else:
                return

    def _on_read(self, read: BlockRead, name: str, result: object) -> None:
        read.size = result if isinstance(result, int) else 0
        if not read.size and name == read.block.name:
            self._disk.report_damage(read.block)
        if read not in self._reads:
            self._arena.give_back("read", read.slot)

    def ready(self) -> BlockRead | None:
        """The next block, once it has been read. A bad one ends the run."""
        if self._reads and self._reads[0].size == 0:
            self.abandon()
        return self._reads[0] if self._reads and self._reads[0].size else None

    def take(self) -> BlockRead:
        """Passes the ready block, and the duty to free its slot, to the caller."""
        return self._reads.popleft()

    def abandon(self) -> None:
        self._unread.clear()
        while self._reads:
            read = self._reads.pop()
            if read.size is not None:
                self._arena.give_back("read", read.slot)
