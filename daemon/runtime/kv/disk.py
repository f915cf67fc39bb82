"""The disk tier's index: which blocks of any model are stored, for whom, and within what bounds."""

import errno
import functools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from llmuxd.daemon.memory.plan import MAX_STORED_BLOCKS
from llmuxd.daemon.runtime.engine.step import Save
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.block_files import HEADER_BYTES, BlockFiles, block_path
from llmuxd.daemon.runtime.kv.disk_shares import DiskShares
from llmuxd.daemon.runtime.kv.io_queue import IoQueue, RunIo
from llmuxd.daemon.runtime.kv.owners import SYSTEM, Owner, OwnerKind, Payer
from llmuxd.daemon.runtime.kv.spans import Span, SpanChain
from llmuxd.daemon.runtime.kv.wear import WriteAllowance

_RETRY_SECONDS = 60.0
_FULL = "disk full"


@dataclass(slots=True, eq=False)
class StoredBlock:
    span: Span
    size: int
    named_for: Owner
    payer: Payer
    owners: list[Owner] = field(default_factory=list)
    changes: int = 0  # writes and renames under way; the file cannot be read until they end

    @property
    def name(self) -> str:
        return block_path(self.span, self.named_for)


@dataclass(frozen=True)
class DiskIo:
    files: BlockFiles
    read: RunIo
    write: RunIo


class DiskTier:
    def __init__(
        self,
        io: DiskIo,
        allowance: WriteAllowance,
        clock: Callable[[], float],
        on_error: Callable[[str], None],
    ) -> None:
        self.files = io.files
        # A disk that is judged too slow to read from is not measured again until its figures have expired.
        self.reads = IoQueue(io.read, clock, sample_lifetime=_RETRY_SECONDS)
        self.writes = IoQueue(io.write, clock)
        self.allowance = allowance
        self._clock = clock
        self._blocks: OrderedDict[bytes, StoredBlock] = OrderedDict()  # least recently used first
        self._shares = DiskShares(MAX_STORED_BLOCKS)
        self._owned: dict[Owner, set[StoredBlock]] = {}
        self._limit = self._capacity = 0
        self._measured_at = clock()
        self._stopped_until = 0.0
        self._stopped_by = ""
        self.size = self.errors = self.bytes_written = 0
        self._on_error = on_error
        self._block_bytes = HEADER_BYTES  # the most that a file of the latest model to write takes

    def open(self, limit_bytes: int, models: Collection[bytes], wanted: Mapping[Owner, Payer]) -> None:
        """Indexes what earlier runs left of these models. Blocks, so it is for start-up."""
        # No clock can be trusted to order these, and a sequence's last blocks are the ones it misses least.
        for span, owner, size in sorted(self.files.open(models), key=lambda found: -found[0].start):
            if owner in wanted and span.key not in self._blocks:
                self._insert(StoredBlock(span, size, owner, wanted[owner]))
            else:
                self.files.delete(block_path(span, owner))
        self._limit = limit_bytes
        self._fit_to(self.files.free_bytes())

    def _fit_to(self, free_bytes: object) -> None:
        if isinstance(free_bytes, int):
            self._capacity = min(self._limit, (free_bytes + self.size) // 4)
            self._make_room(0, OwnerKind.SYSTEM, set())

    def _follow_free_space(self) -> None:
        if self._clock() - self._measured_at >= _RETRY_SECONDS:
            self._measured_at = self._clock()
            self.writes.submit(self.files.free_bytes, self._fit_to)

    def expect(self, arena: Arena) -> int:
        """The most that the file of a block from this arena takes. `state` is then about such blocks."""
        self._block_bytes = HEADER_BYTES + arena.slot_bytes
        return self._block_bytes

    @property
    def block_count(self) -> int:
        return len(self._blocks)

    def __contains__(self, block: StoredBlock) -> bool:
        return self._blocks.get(block.span.key) is block

    @property
    def stalled(self) -> str | None:
        """What the disk has left unanswered for too long."""
        return (
            "a read is stalled"
            if self.reads.stalled
            else "a write is stalled"
            if self.writes.stalled
            else None
        )

    @property
    def state(self) -> str:
        if stalled := self.stalled:
            return stalled
        if self._clock() < self._stopped_until:
            return self._stopped_by
        if self._block_bytes > self._capacity:
            return _FULL
        return "write allowance spent" if self.allowance.is_spent(self._block_bytes) else "on"

    def holds_for(self, owner: Owner) -> bool:
        return owner in self._owned

    def find(self, chain: SpanChain, resident: int, limit: int, block_tokens: int) -> list[StoredBlock]:
        """The stored blocks that add to a sequence's first `resident` tokens, up to `limit`, across gaps."""
        found: list[StoredBlock] = []
        follows = True
        for start in range(resident - resident % block_tokens, limit if self._blocks else 0, block_tokens):
            ends = range(min(start + block_tokens, limit), max(start, resident), -1)
            # Trying every length of every block would slow a prompt that is all new.
            keys = (chain.ending_at(end).key for end in (ends if follows else ends[:1]))
            block = next(filter(None, map(self._blocks.get, keys)), None)
            if follows := bool(block and block.span.start == start and chain.holds(block.span)):
                assert block
                found.append(block)
        if found:
            self._touch([*chain.up_to(found[-1].span.start), found[-1].span])
        return found

    def _touch(self, sequence: list[Span]) -> None:
        """Keeps each block younger than those after it, so that a sequence loses its tail first."""
        for span in reversed(sequence):
            if span.key in self._blocks:
                self._blocks.move_to_end(span.key)

    def adopt(self, span: Span, owner: Owner) -> bool:
        """Keeps a block for one more owner. False if it is not stored."""
        block = self._blocks.get(span.key)
        if block and block not in self._owned.get(owner, ()):
            self._own(block, owner)
            self._rename(block)
        return block is not None

    def takes(self, arena: Arena, payer: Payer, privileged: bool) -> bool:
        """Whether a new block would be written."""
        self._follow_free_space()
        size = self.expect(arena)
        return (
            self._clock() >= self._stopped_until
            and size <= self._capacity
            and self.allowance.allows(size * (1 + arena.in_use("write")), payer, privileged)
        )

    def reserve(
        self, span: Span, arena: Arena, owner: Owner, payer: Payer, before: list[Span]
    ) -> StoredBlock | None:
        """Indexes a block that the engine is about to save, which follows the blocks `before`.

        None if only those, or worthier ones, could make room.
        """
        size = self.expect(arena)  # until the true size is known
        for shorter in [block for block in self._owned.get(owner, ()) if block.span.start == span.start]:
            if owner.session and shorter.span.end < span.end:
                self._disown(shorter, owner)
        if not self._make_room(size, owner.kind, {earlier.key for earlier in before}):
            return None
        block = StoredBlock(span, size, owner, payer, changes=1)
        self._insert(block)
        self._touch(before)
        return block

    def write(self, block: StoredBlock, save: Save, arena: Arena) -> None:
        """Follows `reserve` once the engine has had its turn, and frees the slot."""

        def finish(error: object) -> None:
            block.changes -= 1
            arena.give_back("write", save.buffer)
            if isinstance(error, OSError):
                self._stop(error)
                self.discard(block)
            else:
                self.bytes_written += block.size

        if not save.size or block not in self:
            self.discard(block)
            arena.give_back("write", save.buffer)
            return
        self.size += HEADER_BYTES + save.size - block.size
        block.size = HEADER_BYTES + save.size
        self.allowance.spend(block.size, block.payer)
        payload = save.buffer[: save.size]
        durable = block.named_for.durable
        work = functools.partial(self.files.write, block.name, block.span.key, payload, durable)
        self.writes.submit(work, finish, is_block=True)

    def copy_owner(self, source: Owner, target: Owner) -> None:
        for block in list(self._owned.get(source, ())):
            self.adopt(block.span, target)

    def release(self, owner: Owner, still_used: SpanChain | None = None) -> None:
        """Erases an owner's blocks, except those of `still_used` and those that others want."""
        for block in list(self._owned.get(owner, ())):
            if not (still_used and still_used.holds(block.span)):
                self._disown(block, owner)

    def erase(self, keep_durable: bool) -> None:
        for block in list(self._blocks.values()):
            if not (keep_durable and block.named_for.durable):
                self.discard(block)

    def report_damage(self, block: StoredBlock) -> None:
        if block in self and not block.changes:
            self.errors += 1
            self._on_error("a stored block was unreadable and will be recomputed")
            self.discard(block)

    def discard(self, block: StoredBlock) -> None:
        if block in self:
            for owner in block.owners:
                self._unlist(block, owner)
            del self._blocks[block.span.key]
            self.size -= block.size
            self._shares.add(block.payer, -1)
            self.writes.submit(functools.partial(self.files.delete, block.name), lambda _: None)

    def _insert(self, block: StoredBlock) -> None:
        self._blocks[block.span.key] = block
        self.size += block.size
        self._shares.add(block.payer, 1)
        self._own(block, block.named_for)

    def _own(self, block: StoredBlock, owner: Owner) -> None:
        # A system prompt stays whoever else closes, so listing its sessions would only cost memory.
        if SYSTEM not in block.owners:
            block.owners.append(owner)
            self._owned.setdefault(owner, set()).add(block)

    def _disown(self, block: StoredBlock, owner: Owner) -> None:
        if block.owners == [owner]:
            self.discard(block)
        else:
            block.owners.remove(owner)
            self._unlist(block, owner)
            self._rename(block)

    def _unlist(self, block: StoredBlock, owner: Owner) -> None:
        self._owned[owner].remove(block)
        if not self._owned[owner]:
            del self._owned[owner]

    def _rename(self, block: StoredBlock) -> None:
        """The file's name carries its worthiest owner, which is all that a restart remembers."""

        def finish(_: object) -> None:
            block.changes -= 1

        # Renames would pile up without bound. A stale name costs at most the block, at the next start.
        if self.writes.stalled:
            return
        old = block.name
        block.named_for = min(block.owners, key=lambda owner: (-owner.kind, owner.session))
        if block.name != old:
            block.changes += 1
            self.writes.submit(functools.partial(self.files.rename, old, block.name), finish)

    def _make_room(self, size: int, kind: OwnerKind, spared: set[bytes]) -> bool:
        def among(system_too: bool) -> Iterator[StoredBlock]:
            for key, block in self._blocks.items():
                if key not in spared and (system_too or block not in system):
                    yield block

        while self.size + size > self._capacity or len(self._blocks) + bool(size) > MAX_STORED_BLOCKS:
            # System prompts go last, unless they fill half the tier: an app may use a new one every time.
            system = self._owned.get(SYSTEM, set())
            crowding = len(system) * 2 > min(MAX_STORED_BLOCKS, self._capacity // self._block_bytes)
            victim = self._shares.victim(functools.partial(among, crowding))
            if victim is None and kind is OwnerKind.SYSTEM:
                victim = next(among(system_too=True), None)
            if victim is None:
                return False
            self.discard(victim)
        return True

    def _stop(self, error: OSError) -> None:
        self.errors += 1
        self._stopped_until = self._clock() + _RETRY_SECONDS
        self._stopped_by = (
            _FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else f"{error.strerror}".lower()
        )
        self._on_error(f"KV is not being written: {self._stopped_by}")
