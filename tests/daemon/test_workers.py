"""The order in which text work is done."""

import asyncio
import threading
import weakref

from llmuxd.daemon.memory.shares import Client
from llmuxd.daemon.scheduler.job import Rank
from llmuxd.daemon.turns.operation import Origin
from llmuxd.daemon.workers import FairWorker, TextWorkers

LONG = 20_000


def origin(pid, rank=Rank.NORMAL):
    return Origin(Client(0, pid), rank)


def order_of(*work):
    """Each piece is (label, origin, size), and all arrive while the thread is busy."""

    async def run():
        worker, gate, done = FairWorker("test"), threading.Event(), []
        pieces = [worker.run(origin(0), LONG, gate.wait)]
        pieces += [worker.run(whose, size, done.append, label) for label, whose, size in work]
        together = asyncio.gather(*pieces)
        await asyncio.sleep(0)
        gate.set()
        await together
        return "".join(done)

    return asyncio.run(run())


def test_interactive_work_goes_first_however_long_it_is():
    burst = [("n", origin(1), 10)] * 5
    assert order_of(*burst, ("i", origin(2, Rank.INTERACTIVE), 10 * LONG)) == "innnnn"


def test_one_process_does_not_wait_out_anothers_burst():
    assert order_of(*[("a", origin(1), LONG)] * 5, ("b", origin(2), LONG)) == "abaaaa"


def test_background_work_yields_but_is_not_starved():
    order = order_of(*[("b", origin(1, Rank.BACKGROUND), LONG)] * 2, *[("n", origin(2), LONG)] * 40)
    assert 10 < order.index("b") < order.rindex("b") < 40


def test_short_work_passes_long_work_and_cancelled_work_is_freed_at_once():
    async def run():
        workers, gate, text = TextWorkers(), threading.Event(), set()
        held = weakref.ref(text)
        running = asyncio.ensure_future(workers.run(origin(1), None, gate.wait))
        waiting = asyncio.ensure_future(workers.run(origin(1), LONG, len, text))
        try:
            assert await workers.run(origin(1), 10, len, "abc") == 3
            waiting.cancel()
            await asyncio.wait([waiting])
            del text, waiting
            await asyncio.sleep(0)
            assert held() is None
        finally:
            gate.set()
        await running

    asyncio.run(run())
