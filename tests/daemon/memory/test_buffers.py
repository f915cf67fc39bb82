"""What is cached in the buffers never costs a client its room."""

from llmuxd.daemon.common.origin import Client
from llmuxd.daemon.memory.buffers import BufferBudget, Use


def test_the_cache_takes_only_unused_room_and_gives_it_back_on_demand():
    budget, drops = BufferBudget(1000), []

    def cache(size):
        return budget.try_cache(size, lambda: drops.append(size))

    assert not cache(401) and cache(400)
    request = budget.charge(Use.REQUEST, Client(1, 1))
    assert request.try_resize(300) and not drops
    assert request.try_resize(600) and drops == [400] and budget.used == 600
    assert not cache(200) and cache(100)
