"""The order in which idle lanes leave the pool."""

from llmuxd.daemon.runtime.kv.owners import SYSTEM
from llmuxd.daemon.runtime.kv.pool import Lane, Pool

# For how many more turns than other lanes a system prompt is spared.
_SYSTEM_BONUS = 64


def eviction_order(pool: Pool) -> list[Lane]:
    """The idle lanes, least worthy first."""
    idle = sorted((lane for lane in pool.lanes if not lane.active), key=lambda lane: lane.worth)
    few = (len(pool.lanes) + len(pool.free_sequences)) // 3
    # An app may use a new system prompt every time, so only the latest few are spared.
    systems = [lane for lane in reversed(idle) if len(lane.tokens) <= lane.claims.get(SYSTEM, 0)][:few]
    # However many other turns go by, the latest interactive conversations keep up to half of the pool.
    urgent: list[Lane] = []
    room = pool.total_blocks // 2
    for lane in reversed(idle):
        is_open = lane.payer.interactive and any(owner.session for owner in lane.claims)
        if is_open and len(urgent) < few and (room := room - len(lane.blocks)) >= 0:
            urgent.append(lane)
    return sorted(idle, key=lambda lane: (lane in urgent, lane.worth + _SYSTEM_BONUS * (lane in systems)))
