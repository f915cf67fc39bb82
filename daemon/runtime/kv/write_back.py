"""Chooses which KV to write before it is evicted: what must outlive the daemon, and what is next to go."""

from llmuxd.daemon.runtime.kv.eviction import eviction_order
from llmuxd.daemon.runtime.kv.owners import SYSTEM, Owner
from llmuxd.daemon.runtime.kv.pool import Pool
from llmuxd.daemon.runtime.kv.spill import Spiller

# This share of the pool is kept free or already on disk, so that eviction does not wait.
_READY_SHARE = 0.2


class WriteBack:
    def __init__(self, pool: Pool, spiller: Spiller | None) -> None:
        self._pool = pool
        self._spiller = spiller
        self._to_persist: set[Owner] = {SYSTEM}
        self.is_due = False

    @property
    def is_writing(self) -> bool:
        return self._spiller is not None and self._spiller.arena.in_use("write") > 0

    def note_claim(self, owner: Owner) -> None:
        self.is_due |= owner in self._to_persist

    def forget(self, owner: Owner) -> None:
        self._to_persist.discard(owner)

    def persist(self, owner: Owner) -> None:
        """Asks for an owner's resident KV to be written when the engine has time."""
        self._to_persist.add(owner)
        for lane in self._pool.lanes:
            # The disk may have refused or dropped some of it since it was listed.
            if owner in lane.claims:
                lane.unsaved = None
        self.is_due = True

    def write_ahead(self, most: int, durable_too: bool) -> None:
        """Saves up to `most` blocks."""
        spiller = self._spiller
        if not (spiller and self.is_due) or (durable_too and not self._save_durable(spiller, most)):
            return
        self.is_due = not (self._prepare_eviction(spiller, most) and durable_too)

    def save_all(self, durable_only: bool) -> bool:
        """Saves what anyone claims, before the pool goes. False while more is to be copied out."""
        return self._spiller is None or all(
            self._spiller.save(lane, lambda _, owner: owner.durable or not durable_only)
            for lane in reversed(eviction_order(self._pool))
        )

    def _save_durable(self, spiller: Spiller, most: int) -> bool:
        for lane in self._pool.lanes:
            if lane.unsaved != [] and not spiller.save(
                lane, lambda _, owner: owner in self._to_persist, most
            ):
                return False
        self._to_persist = {SYSTEM}
        return True

    def _prepare_eviction(self, spiller: Spiller, most: int) -> bool:
        pool = self._pool
        shortfall = int(pool.total_blocks * _READY_SHARE) - pool.free_blocks
        needs_sequence = not pool.free_sequences
        for lane in eviction_order(pool):
            if shortfall <= 0 and not needs_sequence:
                break
            own_blocks = sum(block.references == 1 for block in lane.blocks)
            count = own_blocks if needs_sequence else min(own_blocks, shortfall)
            start = (len(lane.blocks) - count) * pool.block_tokens
            if not spiller.save(lane, lambda span, _, start=start: span.end > start, most):  # type: ignore[misc]
                return False
            shortfall -= own_blocks
            needs_sequence = False
        return True
