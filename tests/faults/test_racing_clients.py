"""Eight clients chat, abort and close at random, all in the same few sessions."""

import asyncio
import random

from llmuxd.protocol.errors import Code
from llmuxd.tools.soak.link import Link, Tally
from llmuxd.tools.soak.watcher import held
from support.daemon import wait_until

CLIENTS = 8
ROUNDS = 60
GONE = (Code.NOT_FOUND,)


def check_history(history):
    """Whole turns only, and every one of them this session's."""
    system, *turns = history["messages"]
    assert [message["role"] for message in turns] == ["user", "assistant"] * (len(turns) // 2)
    assert all(message["text"].startswith(system["text"]) for message in turns[::2])


async def race(socket, tally, seed):
    chance = random.Random(seed)
    link = await Link.open(socket, tally)
    for number in range(ROUNDS):
        name = chance.choice("ABC")
        if not (opened := await link.call("session.open", GONE, name=name, system=name)):
            continue
        session = {"session": opened["session"]}
        turn = link.call("session.chat", GONE, **session, text=f"{name} {number}", max_tokens=8, stream=True)
        if chance.random() < 0.5:
            await turn.began.wait()
        move = chance.choice(("session.abort", "session.close", "session.reset", "hang up", *["wait"] * 6))
        if move == "hang up":
            await link.hang_up()
            link = await Link.open(socket, tally)
        elif move != "wait":
            await link.call(move, GONE, **session)
        await turn
        if history := await link.call("session.history", GONE, **session):
            check_history(history)
    await link.hang_up()


def test_each_request_ends_exactly_once_and_nothing_is_left(start_cramped):
    daemon, faults = start_cramped(), []

    async def race_all():
        racing = asyncio.gather(*(race(daemon.socket, tally, seed) for seed in range(CLIENTS)))
        await asyncio.wait_for(racing, 300)

    tally = Tally(faults.append)
    try:
        asyncio.run(race_all())
    finally:
        assert faults == []
    assert tally.requests == tally.answers + tally.abandoned
    assert tally.outcomes["length"] and tally.outcomes["aborted"]
    with daemon.client() as client:
        for info in client.sessions():
            client.call("session.close", session=info["session"])
        wait_until(lambda: not held(client.status()))
    assert daemon.stop() == 0
    assert "File " not in daemon.log()
