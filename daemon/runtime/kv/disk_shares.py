"""Whose blocks make way in a full disk tier.

A cache can take back what it has lent, so nothing is kept empty: one app may fill the tier, and the reserves
shelter the blocks of those who hold little.
"""

from collections.abc import Callable, Iterator
from typing import Protocol

from llmuxd.daemon.memory.shares import Shares, default_reserve
from llmuxd.daemon.runtime.kv.owners import Payer


class _Charged(Protocol):
    payer: Payer


class DiskShares:
    def __init__(self, most_blocks: int) -> None:
        self._shares = Shares(most_blocks)
        self._interactive_blocks = 0

    def add(self, payer: Payer, blocks: int) -> None:
        self._shares.add(payer.client, blocks)
        self._interactive_blocks += blocks * payer.interactive

    def victim[Block: _Charged](self, oldest_first: Callable[[], Iterator[Block]]) -> Block | None:
        """The oldest block that is not sheltered. Shelter narrows until it covers at most half the tier."""
        used, held = self._shares.used, self._shares.held
        reserve = default_reserve(used)
        for process_reserve in (reserve, reserve // 4, 0):
            for passed, block in enumerate(oldest_first()):
                if passed * 2 > used:
                    break
                client, interactive = block.payer
                if not (
                    held(client) <= process_reserve
                    or held(client.uid) <= reserve
                    or (interactive and self._interactive_blocks <= reserve)
                ):
                    return block
        return next(oldest_first(), None)
