"""The order in which text work is done."""

import asyncio
import random
import threading
import weakref

from llmuxd.daemon.common.origin import Client, Origin, Rank
from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.common.workers import FairWorker, TextWorkers
from llmuxd.daemon.conversation.window import Window
from llmuxd.daemon.storage.history import History, Message
from support.tiny_daemon import restart
from support.wire import Wire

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


def test_a_flood_of_interactive_work_does_not_shut_out_another_process():
    order = order_of(*[("i", origin(1, Rank.INTERACTIVE), LONG)] * 100, ("n", origin(2), LONG))
    assert 5 < order.index("n") < 20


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


def test_a_turn_is_sized_by_the_history_that_it_may_have_to_trim():
    history = History(messages=(Message("user", "x" * 400),) * 20, prefix=make_tokens([0] * 2000))
    roomy, full = (Window(None, tokens, 128 * 1024, may_drop=True) for tokens in (8192, 2048))
    assert roomy.fitting_work(history, 10, room=256) < history.size < full.fitting_work(history, 10, room=256)


def test_a_long_interactive_session_is_loaded_ahead_of_a_burst_of_long_work(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    with Wire(daemon.socket) as wire:
        urgent = wire.open(name="voice", priority="interactive")
        for _ in range(60):
            wire.call("session.append", session=urgent, role="user", text="word " * 20)
    with restart(daemon) as wire:
        rng = random.Random(1)
        burst = [("tokenize", {"text": rng.randbytes(5000).hex()}) for _ in range(200)]
        # The daemon reads them faster than it works through them.
        request = wire.send_together(*burst, ("session.history", {"session": urgent}))[-1]
        assert len(wire.result(request)["messages"]) == 60
        assert len(wire.received) < len(burst)
