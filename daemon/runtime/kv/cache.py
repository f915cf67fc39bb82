"""Decides what stays in the pool: prefix reuse, owners' claims and eviction.

Methods that change cells may be called only between steps. Claims may change at any time.
"""

from collections.abc import Callable

from llmuxd.daemon.common.counters import Counters
from llmuxd.daemon.common.tokens import Tokens, common_prefix
from llmuxd.daemon.runtime.engine.step import Load
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.disk import StoredBlock
from llmuxd.daemon.runtime.kv.eviction import eviction_order
from llmuxd.daemon.runtime.kv.owners import SYSTEM, Owner, Payer
from llmuxd.daemon.runtime.kv.pool import Lane, Pool
from llmuxd.daemon.runtime.kv.restore import BlockRead, Restore
from llmuxd.daemon.runtime.kv.spans import CacheKey
from llmuxd.daemon.runtime.kv.spill import Spiller
from llmuxd.daemon.runtime.kv.write_back import WriteBack

# Whether to wait for the disk, rather than drop unsaved KV of this lane.
MayWait = Callable[[Lane], bool]

MAX_FRAGMENTATION = 0.25
# A lane's worth counts turns. One that a session claims is spared for this many more.
_CLAIM_BONUS = 8


class KvCache:
    def __init__(self, pool: Pool, spiller: Spiller | None, counters: Counters) -> None:
        self.counters = counters
        self.pool = pool
        self._spiller = spiller
        self.disk = spiller.disk if spiller else None
        self._turns = 0
        self._untidy: set[Lane] = set()
        self._loads: list[BlockRead] = []
        self.write_back = WriteBack(pool, spiller)
        self.dropped_blocks = 0

    # Lanes for turns

    def acquire(
        self,
        key: CacheKey,
        payer: Payer,
        tokens: Tokens,
        limit: int,
        owner: Owner | None,
        may_wait: MayWait,
        *,
        shares_only: bool,
        restores: bool,
    ) -> tuple[Lane, list[StoredBlock]] | None:
        """An active lane holding as much of `tokens` as memory has, and what the disk can add to it.

        None if evicting must first wait for the disk. With `shares_only`, the lane that had them is kept.
        """
        pool = self.pool
        while True:
            source, length = pool.match(key, tokens, limit)
            stored = self._find_stored(key, tokens, length, limit) if restores else []
            start = min(length, stored[0].span.start) if stored else length
            if source:
                source.worth = max(source.worth, self._turns if length * 2 > len(source.tokens) else 0)
            # A recurrent state that had to be evicted to make room for its own copy would be read for ever.
            is_cornered = (
                not (pool.policy.is_paged or pool.free_blocks) and self._next_victim(spare=source) is source
            )
            if source and (
                is_cornered
                or (not shares_only and self._can_take_over(source, length, owner, start < length))
            ):
                lane = source
                pool.set_active(lane, True)
                if start < len(lane.tokens):
                    pool.cut(lane, start)
                break
            if pool.free_sequences and pool.free_blocks:
                lane = pool.open(key, source, start)
                break
            victim = self._next_victim(spare=source)
            if not (victim and self._evict_tail(victim, may_wait)):
                return None
            # A sequence is freed only by the whole of one lane.
            while not pool.free_sequences:
                if not self._evict_tail(victim, may_wait):
                    return None
        self._turns += 1
        self.write_back.is_due = True
        lane.payer = payer
        return lane, stored

    def _find_stored(self, key: CacheKey, tokens: Tokens, resident: int, limit: int) -> list[StoredBlock]:
        if not self._spiller:
            return []
        chain = self._spiller.chain(key, tokens)
        return self._spiller.disk.find(chain, resident, limit, self.pool.block_tokens)

    def _can_take_over(self, lane: Lane, length: int, owner: Owner | None, restoring: bool) -> bool:
        """Whether a turn may continue in the lane itself, because nobody would miss the rest of it."""
        if lane.active:
            return False
        if not self.pool.policy.is_paged:
            # The state at the end of a system prompt cannot be had again once a turn has run on from it.
            return lane.claims.get(SYSTEM) != length
        rest_is_stale = owner in lane.claims or len(lane.tokens) - length < self.pool.block_tokens
        return (
            rest_is_stale
            and lane.claimed <= length
            and (restoring or not self.pool.splits_shared_block(lane, length))
        )

    def grow(self, lane: Lane, length: int, may_wait: MayWait) -> bool:
        """Allocates blocks for `length` tokens, evicting as needed. False if that must wait for the disk."""
        count = self.pool.blocks_for(length) - len(lane.blocks)
        self.write_back.is_due |= count > 0
        while count > self.pool.free_blocks:
            if not ((victim := self._next_victim()) and self._evict_tail(victim, may_wait)):
                return False
        self.pool.allocate(lane, length)
        return True

    def restore(self, blocks: list[StoredBlock]) -> Restore:
        assert self._spiller
        return Restore(self._spiller.disk, self._spiller.arena, blocks)

    def load(self, lane: Lane, tokens: Tokens, read: BlockRead) -> None:
        """Appends a block that has been read to a lane that has grown to hold it."""
        lane.tokens += tokens[read.block.span.start : read.block.span.end]
        read.load = Load(lane.sequence, read.slot[: read.size])
        self.pool.ops.append(read.load)
        self._loads.append(read)

    def release(self, lane: Lane, bonus: int) -> None:
        """Turns an active lane into cache."""
        self.write_back.is_due = True
        self.pool.set_active(lane, False)
        lane.worth = (
            self._turns + bonus + (_CLAIM_BONUS if any(owner.session for owner in lane.claims) else 0)
        )
        if not lane.tokens or self._merge(lane, len(lane.tokens)):
            self._close(lane)

    def discard(self, lane: Lane) -> None:
        """Ends an active lane that holds nothing of use beyond its claims."""
        self.pool.set_active(lane, False)
        self._shrink_to_claims(lane)

    def after_step(self) -> None:
        if self._spiller:
            self._spiller.after_step()
            for read in self._loads:
                self._spiller.arena.give_back("read", read.slot)
                if read.load and read.load.refused:
                    self._spiller.disk.report_damage(read.block)
            self._loads.clear()

    # Claims

    def claim(self, lane: Lane, owner: Owner, length: int) -> None:
        if length > lane.claims.get(owner, 0) and self.pool.policy.reaches(len(lane.tokens), length):
            lane.claims[owner] = length
            lane.unsaved = None
            self.write_back.note_claim(owner)

    def note_system_prompt(self, key: CacheKey, tokens: Tokens, user: Owner | None) -> None:
        if self._spiller and self._spiller.note_system_prompt(key, tokens, user):
            self.write_back.persist(SYSTEM)

    def follow(self, owner: Owner, key: CacheKey, tokens: Tokens) -> None:
        """An owner's history is now `tokens`: it wants that much KV, and no other."""
        best, length = self.pool.match(key, tokens, len(tokens))
        was_resident = any(owner in lane.claims for lane in self.pool.lanes)
        self._drop_claims(owner)
        if best and (was_resident or length + self.pool.block_tokens > len(tokens)):
            self.claim(best, owner, length)
            if length + self.pool.block_tokens > len(best.tokens):
                self._untidy.discard(best)
        if self._spiller and self._spiller.disk.holds_for(owner):
            self._spiller.disk.release(owner, self._spiller.chain(key, tokens))

    def forget(self, owner: Owner) -> None:
        self._drop_claims(owner)
        self.write_back.forget(owner)
        if self.disk is not None:
            self.disk.release(owner)

    def _drop_claims(self, owner: Owner) -> None:
        for lane in self.pool.lanes:
            if lane.claims.pop(owner, None):
                lane.unsaved = None
                self._untidy.add(lane)

    def holds(self, owner: Owner, length: int) -> bool:
        """Whether the pool has the KV of an owner's history of `length` tokens."""
        held = max((lane.claims.get(owner, 0) for lane in self.pool.lanes), default=0)
        return held > 0 and held + self.pool.block_tokens > length

    def tidy(self) -> None:
        """Frees the KV that owners have given up."""
        while self._untidy:
            if not (lane := self._untidy.pop()).active:
                self._shrink_to_claims(lane)

    def _shrink_to_claims(self, lane: Lane) -> None:
        length = lane.claimed
        if not length or self._merge(lane, length):
            self._close(lane)
        elif length < len(lane.tokens) and self.pool.policy.reaches(len(lane.tokens), length):
            self.pool.cut(lane, length)

    def _merge(self, lane: Lane, length: int) -> bool:
        """Hands a lane's claims to another that holds its first `length` tokens, if there is one."""
        for other in self.pool.lanes:
            if other is lane or other.key != lane.key or len(other.tokens) < length:
                continue
            can_serve = all(self.pool.policy.reaches(len(each.tokens), length) for each in (lane, other))
            if can_serve and common_prefix(other.tokens, lane.tokens) >= length:
                for owner, claim in lane.claims.items():
                    self.claim(other, owner, claim)
                if length * 2 > len(other.tokens):
                    other.worth = max(other.worth, lane.worth)
                    other.payer = lane.payer if lane.payer.interactive else other.payer
                return True
        return False

    def _close(self, lane: Lane) -> None:
        self._untidy.discard(lane)
        self.pool.close(lane)

    def clear(self) -> None:
        self._untidy.clear()
        self.pool.clear()

    def reset(self, cells: int, arena: Arena) -> None:
        """For a new engine context, or for none."""
        self._untidy.clear()
        self.pool.reset(cells)
        self.write_back.is_due = False
        if self._spiller:
            self._spiller.arena = arena
            if cells:
                self._spiller.disk.expect(arena)

    # Eviction

    def _next_victim(self, spare: Lane | None = None) -> Lane | None:
        return min(eviction_order(self.pool), key=lambda lane: lane is spare, default=None)

    def _evict_tail(self, lane: Lane, may_wait: MayWait) -> bool:
        """Evicts an idle lane's last block. False if that must wait for the disk."""
        if self._merge(lane, len(lane.tokens)):
            self._close(lane)
            return True
        keep = (len(lane.blocks) - 1) * self.pool.block_tokens
        if keep < (system := lane.claims.get(SYSTEM, 0)) < len(lane.tokens):
            keep = system
        keep = self.pool.policy.nearest(len(lane.tokens), keep)
        if self._spiller and not self._spiller.save(lane, lambda span, _: span.end > keep):
            if may_wait(lane):
                return False
            self.dropped_blocks += 1
        used = self.pool.used_blocks
        # A cut lists the claims anew, yet what was already saved or refused needs no second look.
        unsaved = [entry for entry in lane.unsaved or () if entry[0].end <= keep]
        if keep:
            self.pool.cut(lane, keep)
            lane.unsaved = unsaved
        else:
            self._close(lane)
        self.counters.evicted_blocks += used - self.pool.used_blocks
        return True

    def defragment(self) -> None:
        """Evicts idle lanes' partial blocks until fragmentation is within its bound."""
        pool = self.pool
        for lane in eviction_order(self.pool):
            if pool.fragmentation <= MAX_FRAGMENTATION:
                return
            if len(lane.tokens) % pool.block_tokens:
                self._evict_tail(lane, may_wait=lambda _: True)
