"""Moves claimed KV from the pool to the disk tier."""

from collections import OrderedDict
from collections.abc import Callable

from llmuxd.daemon.common.tokens import Tokens
from llmuxd.daemon.runtime.engine.step import Save
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.disk import DiskTier, StoredBlock
from llmuxd.daemon.runtime.kv.owners import SYSTEM, Owner, OwnerKind
from llmuxd.daemon.runtime.kv.pool import Lane, Pool
from llmuxd.daemon.runtime.kv.spans import CacheKey, Span, SpanChain

_SYSTEM_PROMPTS_REMEMBERED = 256


class Spiller:
    def __init__(self, pool: Pool, disk: DiskTier, keep_system: bool) -> None:
        self._keep_system = keep_system
        self._pool = pool
        self.disk = disk
        self.arena = Arena(0, 0)
        self._saves: list[tuple[StoredBlock, Save]] = []
        # For each recent system prompt, the one owner that has used it, or SYSTEM once several have.
        self._system_users: OrderedDict[int, Owner | None] = OrderedDict()

    def chain(self, key: CacheKey, tokens: Tokens) -> SpanChain:
        return SpanChain(key, tokens, self._pool.block_tokens)

    def note_system_prompt(self, cache_key: CacheKey, tokens: Tokens, user: Owner | None) -> bool:
        """True if this is the use that earns it the reserved part of the write allowance."""
        key = _identity(cache_key, tokens)
        first = self._system_users.pop(key, user)
        self._system_users[key] = user if first == user else SYSTEM
        if len(self._system_users) > _SYSTEM_PROMPTS_REMEMBERED:
            self._system_users.popitem(last=False)
        return first not in (user, SYSTEM)

    def _is_privileged(self, lane: Lane, owner: Owner) -> bool:
        if owner != SYSTEM:
            return owner.kind is OwnerKind.NAMED
        return self._system_users.get(_identity(lane.key, lane.tokens[: lane.claims[SYSTEM]])) == SYSTEM

    def save(self, lane: Lane, wanted: Callable[[Span, Owner], bool], most: int | None = None) -> bool:
        """Has the engine copy out a lane's wanted blocks. False if some must wait for a staging slot."""
        if lane.unsaved is None:
            chain = self.chain(lane.key, lane.tokens)
            # Worthiest owner first, so that a block is written under the name that it will keep.
            claims = [
                claim
                for claim in sorted(lane.claims.items())[::-1]
                if self._keep_system or claim[0] != SYSTEM
            ]
            spans = {length: chain.up_to(length) for length in {length for _, length in claims}}
            lane.unsaved = [(span, owner) for owner, length in claims for span in spans[length]]
        for entry in [entry for entry in lane.unsaved if wanted(*entry)]:
            span, owner = entry
            if not self.disk.adopt(span, owner) and self.disk.takes(
                self.arena, lane.payer, self._is_privileged(lane, owner)
            ):
                if most is not None and len(self._saves) >= most:
                    return False
                if not self._copy_out(lane, span, owner):
                    return False
            lane.unsaved.remove(entry)
        return True

    def _copy_out(self, lane: Lane, span: Span, owner: Owner) -> bool:
        arena = self.arena
        slot = arena.take("write")
        if slot is None:
            return False
        before = self.chain(lane.key, lane.tokens).up_to(span.start)
        if block := self.disk.reserve(span, arena, owner, lane.payer, before):
            save = Save(lane.sequence, span.start, span.end, slot)
            self._pool.ops.append(save)
            self._saves.append((block, save))
        else:
            arena.give_back("write", slot)
        return True

    def after_step(self) -> None:
        for block, save in self._saves:
            self.disk.write(block, save, self.arena)
        self._saves.clear()


def _identity(key: CacheKey, tokens: Tokens) -> int:
    return hash((key, tokens.tobytes()))
