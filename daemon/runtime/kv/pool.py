"""The ledger of the engine's KV cells.

A lane is one engine sequence: its tokens and the table of blocks that hold them. An active lane belongs to a
running turn; the others are cache, found again by their tokens alone. Lanes share whole blocks by reference.
A partial last block is always counted as a lane's own, even when its cells are shared, so the ledger never
counts fewer cells than the engine holds.

Every change is also queued in `ops`, which the engine carries out before its next step.
"""

from dataclasses import dataclass, field

from llmuxd.daemon.common.tokens import Tokens, common_prefix, make_tokens
from llmuxd.daemon.runtime.engine.state_policy import StatePolicy
from llmuxd.daemon.runtime.engine.step import CellOp, Clear, Cut, Share
from llmuxd.daemon.runtime.kv.owners import NOBODY, Owner, Payer
from llmuxd.daemon.runtime.kv.spans import CacheKey, Span


@dataclass(slots=True, eq=False)
class Block:
    references: int = 1
    active_references: int = 1


@dataclass(slots=True, eq=False)
class Lane:
    sequence: int
    key: CacheKey
    tokens: Tokens = field(default_factory=make_tokens)
    blocks: list[Block] = field(default_factory=list)
    payer: Payer = NOBODY  # the latest to use it
    active: bool = True
    promised: int = 0  # how many blocks an active lane may grow to
    worth: int = 0  # idle lanes are evicted lowest first
    claims: dict[Owner, int] = field(default_factory=dict)  # how many tokens each owner wants kept
    unsaved: list[tuple[Span, Owner]] | None = None  # claimed blocks not yet on disk; None until listed

    @property
    def claimed(self) -> int:
        return max(self.claims.values(), default=0)


class Pool:
    def __init__(self, cells: int, sequences: int, block_tokens: int, policy: StatePolicy) -> None:
        self.block_tokens = block_tokens
        self.total_blocks = cells // block_tokens
        self.policy = policy
        self.lanes: list[Lane] = []
        self.free_sequences = list(range(sequences))[::-1]
        self.used_blocks = self.active_blocks = self.peak_blocks = 0
        self.ops: list[CellOp] = []

    @property
    def free_blocks(self) -> int:
        return self.total_blocks - self.used_blocks

    @property
    def reserved_blocks(self) -> int:
        return sum(max(0, lane.promised - len(lane.blocks)) for lane in self.lanes if lane.active)

    @property
    def unpromised_blocks(self) -> int:
        """Blocks that are free or only cached, and promised to no turn."""
        return self.total_blocks - self.active_blocks - self.reserved_blocks

    @property
    def fragmentation(self) -> float:
        empty_slots = sum(-len(lane.tokens) % self.block_tokens for lane in self.lanes)
        return empty_slots / max(1, self.total_blocks * self.block_tokens)

    def blocks(self) -> list[Block]:
        """Each block in use, once."""
        return list(dict.fromkeys(block for lane in self.lanes for block in lane.blocks))

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_tokens)

    def match(self, key: CacheKey, tokens: Tokens, limit: int) -> tuple[Lane | None, int]:
        """The lane that holds most of `tokens`, up to `limit`. Of equals, the shortest idle one."""
        best, best_fit = None, (0, True, 0)
        for lane in self.lanes:
            if lane.key == key:
                length = min(limit, common_prefix(lane.tokens, tokens))
                fit = (length, not lane.active, length - len(lane.tokens))
                if fit > best_fit and self.policy.reaches(len(lane.tokens), length):
                    best, best_fit = lane, fit
        return best, best_fit[0]

    def open(self, key: CacheKey, source: Lane | None = None, length: int = 0) -> Lane:
        """A new active lane that shares the first `length` tokens of `source`. No KV is copied."""
        lane = Lane(self.free_sequences.pop(), key)
        self.lanes.append(lane)
        if source and length:
            lane.blocks = source.blocks[: length // self.block_tokens]
            for block in lane.blocks:
                block.references += 1
                self._count_active(block, +1)
            self.allocate(lane, length)
            lane.tokens = source.tokens[:length]
            self.ops.append(Share(source.sequence, lane.sequence, length))
        return lane

    def set_active(self, lane: Lane, active: bool) -> None:
        lane.active = active
        lane.promised = 0
        for block in lane.blocks:
            self._count_active(block, +1 if active else -1)

    def allocate(self, lane: Lane, length: int) -> None:
        """Gives an active lane the blocks for `length` tokens, before the engine fills them."""
        count = self.blocks_for(length) - len(lane.blocks)
        if count > self.free_blocks:
            raise MemoryError("the KV pool is overdrawn")
        for _ in range(count):
            lane.blocks.append(Block())
            self.used_blocks += 1
            self.active_blocks += 1
        self.peak_blocks = max(self.peak_blocks, self.used_blocks)

    def splits_shared_block(self, lane: Lane, length: int) -> bool:
        """Such a cut is not allowed: the lane would need a block of its own for the part that it keeps."""
        return length % self.block_tokens > 0 and lane.blocks[length // self.block_tokens].references > 1

    def cut(self, lane: Lane, length: int) -> None:
        del lane.tokens[length:]
        while len(lane.blocks) > self.blocks_for(length):
            block = lane.blocks.pop()
            block.references -= 1
            self.used_blocks -= not block.references
            if lane.active:
                self._count_active(block, -1)
        if lane.claimed > length:
            lane.claims = {owner: min(claim, length) for owner, claim in lane.claims.items() if length}
            lane.unsaved = None
        if self.ops and isinstance(last := self.ops[-1], Cut) and last.sequence == lane.sequence:
            self.ops.pop()
        self.ops.append(Cut(lane.sequence, length))

    def close(self, lane: Lane) -> None:
        self.cut(lane, 0)
        self.lanes.remove(lane)
        self.free_sequences.append(lane.sequence)

    def clear(self) -> None:
        for lane in self.lanes[:]:
            self.close(lane)
        self.ops.append(Clear())

    def reset(self, cells: int) -> None:
        """For a new engine context, or for none."""
        self.clear()
        self.ops.clear()
        self.peak_blocks = 0
        self.total_blocks = cells // self.block_tokens

    def _count_active(self, block: Block, change: int) -> None:
        was_active = block.active_references > 0
        block.active_references += change
        self.active_blocks += (block.active_references > 0) - was_active
