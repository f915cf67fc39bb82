import asyncio
import functools

import pytest

from llmuxd import AsyncClient, Code, LlmuxdError
from support.turns import CAPITAL, ENDLESS, SHORT, asked


def with_session(test):
    """Runs `async def test(client, session)` against the shared daemon."""

    async def main(daemon):
        async with AsyncClient(daemon.socket) as client, client.open("Be brief.") as session:
            await test(client, session)

    def run(daemon):
        asyncio.run(main(daemon), debug=True)

    return run


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures), debug=True))


async def failure(awaitable):
    with pytest.raises(LlmuxdError) as caught:
        await awaitable
    return caught.value


async def assert_one_turn_was_aborted(session):
    reply = await session.chat(CAPITAL, **SHORT)
    assert [message["text"] for message in await session.history()] == ["Be brief.", CAPITAL, reply.text]
    assert (await session.info())["aborted_turns"] == 1


@with_session
async def test_concurrent_streams_do_not_mix(client, session):
    async def read(stream):
        assert "".join([piece async for piece in stream]) == stream.reply.text
        return stream.reply.text

    options = {"temperature": 0, "max_tokens": 16}
    streams = (
        session.stream(CAPITAL, **options),
        client.stream(asked("What is the capital of Japan?"), **options),
    )
    france, japan = await asyncio.gather(*map(read, streams))
    assert "Paris" in france
    assert "Tokyo" in japan


@with_session
async def test_sessions_open_in_every_usual_way(client, session):
    awaited, in_a_task = await client.open(), await asyncio.create_task(session.fork())
    async with awaited, client.open(name="kept by async with") as named:
        assert len({session.id, awaited.id, in_a_task.id, named.id}) == 4
    assert (await failure(awaited.info())).code == Code.NOT_FOUND
    assert (await named.info())["name"] == "kept by async with"
    await named.close()


@with_session
async def test_cancelling_a_task_aborts_its_turn(client, session):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(session.chat("Go on.", **ENDLESS), 0.2)
    await assert_one_turn_was_aborted(session)


@with_session
async def test_cancelling_a_reader_aborts_its_turn(client, session):
    stream = session.stream("Go on.", **ENDLESS)
    await anext(stream)

    async def read():
        while True:
            await anext(stream)

    with pytest.raises(TimeoutError):
        await asyncio.wait_for(read(), 0.1)
    await assert_one_turn_was_aborted(session)


@with_session
async def test_leaving_a_loop_aborts_its_turn(client, session):
    stream = session.stream("Go on.", **ENDLESS)
    async for _ in stream:
        break
    await assert_one_turn_was_aborted(session)
    assert stream.reply.finish == "aborted"


@with_session
async def test_abort_keeps_what_was_spoken(client, session):
    async with session.stream("Go on.", **ENDLESS) as stream:
        spoken = await anext(stream) + await anext(stream)
        assert (await stream.abort(keep_chars=len(spoken))).finish == "aborted"
    assert (await session.history())[-1]["text"] == spoken


@with_session
async def test_large_requests_keep_their_place_and_oversized_ones_are_refused(client, session):
    large = session.stream("1 " * 600 + " " * 4000, **ENDLESS)
    assert await session.abort() == 1
    assert (await large.wait()).finish == "aborted"
    assert (await failure(session.chat("x" * 2**20))).code == Code.TOO_LARGE
    assert len(await client.tokenize("1" * 5000)) == 5000


@on_a_loop
async def test_it_connects_on_first_use_and_reports_a_lost_daemon(start_daemon, smol_model):
    daemon = start_daemon(smol_model)
    client = AsyncClient(daemon.socket)
    stream = client.stream(asked("Go on."), **ENDLESS)
    await anext(stream)
    daemon.kill()
    assert (await failure(stream.wait())).code == (await failure(client.hello())).code == Code.DISCONNECTED
    await client.close()


@on_a_loop
async def test_the_wait_for_a_daemon_is_bounded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for attempt in (AsyncClient.hello, AsyncClient.__aenter__):
        assert "no daemon is listening" in (await failure(attempt(AsyncClient("absent.sock", 0.05)))).message
