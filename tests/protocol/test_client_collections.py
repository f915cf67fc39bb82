"""Embeddings and collections through both Python clients, on a daemon whose messages are small."""

import asyncio
import math

import pytest

from llmuxd import AsyncClient, Client, Code, LlmuxdError

ITEMS = [{"text": text, "label": "light"} for text in ("turn on the lamp", "lights off", "dim the lights")]
ITEMS += [{"text": text, "label": "music"} for text in ("play jazz", "put on a song", "play my playlist")]
# More than one request takes, by count and by bytes. Spaces are bytes that cost no tokens.
MANY = [f"note {number}" + " " * (2000 if number % 7 == 0 else 0) for number in range(300)]
TOO_LONG = "word " * 600


@pytest.fixture
def client(minilm_daemon):
    with minilm_daemon.client() as client:
        assert sum(map(len, MANY[:256])) > client.hello()["limits"]["message_bytes"]
        yield client


def test_a_long_list_keeps_its_order(client):
    vectors = client.embed(MANY, timeout_ms=120_000)
    assert len(vectors) == len(MANY)
    for index in (0, 127, 128, 256, 299):
        [alone] = client.embed([MANY[index]])
        assert max(range(len(MANY)), key=lambda at: math.sumprod(vectors[at], alone)) == index
    assert vectors[0] == pytest.approx(client.call("embed", texts=MANY[:1])["vectors"][0], abs=0.01)
    assert client.embed([]) == []


def test_an_error_points_into_the_callers_list(client):
    with pytest.raises(LlmuxdError) as refusal:
        client.embed([*MANY, TOO_LONG])
    assert (refusal.value.code, refusal.value.details["index"]) == (Code.TOO_LARGE, len(MANY))
    with pytest.raises(LlmuxdError, match="too_large"):
        client.embed(["short", "x" * 2_000_000])
    with pytest.raises(LlmuxdError, match="invalid_request: texts"):
        client.embed("one text is not a list of letters")


def test_the_parts_share_one_deadline(client):
    with pytest.raises(LlmuxdError, match="timeout"):
        client.embed([f"note {number}" for number in range(200_000)], timeout_ms=1500)


def test_a_long_put_adds_up_and_a_replacement_is_never_split(client):
    notes, items = client.collection("notes"), [{"text": text} for text in MANY]
    first, again = notes.put(items), notes.put(items)
    assert (first, first.embedded, again, again.embedded) == (len(MANY), len(MANY), len(MANY), 0)
    with pytest.raises(LlmuxdError, match="too_large"):
        notes.put(items, replace=True)
    assert notes.put([]) == len(MANY)
    assert notes.put(items[1:3], replace=True) == 2
    notes.remove([])
    assert [(each["name"], each["count"]) for each in client.collections()] == [("notes", 2)]
    notes.remove()


def test_a_collection_keeps_its_client_open(minilm_daemon):
    commands = Client(minilm_daemon.socket).collection("commands")
    commands.put(ITEMS, model="minilm")
    found = commands.classify("turn the lights on")
    assert (found.label, found.ranking[0]) == ("light", {"label": "light", "score": found.confidence})
    assert commands.classify("turn the lights on", threshold=0.999)[::3] == (None, pytest.approx(0.999))
    commands.remove()


def test_cancelling_a_task_ends_its_turn(minilm_daemon):
    async def main():
        async with AsyncClient(minilm_daemon.socket) as client:
            await client.sleep(hold=True)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.collection("never").put(ITEMS), 0.2)
            await client.wake()
            await client.collection("later").put(ITEMS)
            assert [each["name"] for each in await client.collections()] == ["later"]
            await client.collection("later").remove()

    asyncio.run(main())


def test_the_same_with_asyncio(minilm_daemon):
    async def main():
        async with AsyncClient(minilm_daemon.socket) as client:
            commands = client.collection("async")
            assert await commands.put(ITEMS) == len(ITEMS)
            assert (await commands.classify("play a tune")).label == "music"
            [hit] = await commands.search("jazz", limit=1)
            assert (hit.text, hit.label) == ("play jazz", "music")
            await commands.remove([hit.id])
            assert (await commands.search("jazz"))[0].text != hit.text
            await commands.remove()
            with pytest.raises(LlmuxdError) as refusal:
                await client.embed([*MANY, TOO_LONG])
            assert refusal.value.details["index"] == len(MANY)
            assert len(await client.embed(MANY)) == len(MANY)

    asyncio.run(main())
