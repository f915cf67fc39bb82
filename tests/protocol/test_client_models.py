"""Choosing a model, sleeping and waking, through both Python clients."""

import asyncio

import pytest

from llmuxd import AsyncClient, Code, LlmuxdError
from llmuxd.tools.soak.tiny_models import write_tiny_adapter
from support.shelf import ALIAS, ALIASED, BRIEFLY, loaded
from support.turns import WEATHER_TOOL

HELLO = [{"role": "user", "text": "hello"}]


def test_model_selects_on_every_call_that_takes_it(shelf):
    with shelf.client() as client:
        assert {model["name"]: model["aliases"] for model in client.models()}[ALIASED] == [ALIAS]
        text = client.generate(HELLO, model=ALIAS, **BRIEFLY).text
        assert text != client.generate(HELLO, **BRIEFLY).text
        assert "".join(client.stream(HELLO, model=ALIASED, **BRIEFLY)) == text
        session = client.open(model=ALIAS)
        assert (session.chat("hello", **BRIEFLY).text, session.info()["model"]) == (text, ALIASED)
        assert client.tokenize("hello", model=ALIAS)
        with pytest.raises(LlmuxdError) as refusal:
            client.tokenize("hello", model="absent")
        assert (refusal.value.code, ALIASED in refusal.value.details["known"]) == (Code.NOT_FOUND, True)


def test_a_session_takes_an_adapter_examples_and_calls(shelf):
    write_tiny_adapter(shelf.options["model_dir"] / "tuned.gguf")
    calls = [{"name": "get_weather", "arguments": {"city": "Oslo"}}]
    with shelf.client() as client:
        plain = client.open(tools=[WEATHER_TOOL])
        examples = [*HELLO, {"role": "assistant", "text": "hi"}]
        session = client.open(adapter="tuned", tools=[WEATHER_TOOL], examples=examples)
        assert 0 < session.tool_tokens < plain.system_tokens < session.system_tokens
        session.append("user", "Is it raining in Oslo?")
        session.append("assistant", tool_calls=calls)
        assert (session.history()[-1]["tool_calls"], session.info()["adapter"]) == (calls, "tuned")


def test_a_hold_keeps_turns_waiting_until_its_client_closes(shelf):
    with shelf.client() as app:
        session = app.open()
        with shelf.client() as camera:
            assert 0 < camera.sleep(hold=True) <= camera.status()["memory"]["peak_bytes"]
            with pytest.raises(LlmuxdError, match="timeout"):
                session.chat("hello", timeout_ms=50)
            assert session.stream("hello").abort().finish == "aborted"
            waiting = session.stream("hello", **BRIEFLY)
            assert loaded(app) == set()
        assert waiting.reply.finish == "length"


def test_one_asyncio_client_can_hold_ask_and_wake(shelf):
    async def main():
        async with AsyncClient(shelf.socket) as client:
            await client.sleep(hold=True)
            turn = asyncio.create_task(client.generate(HELLO, model=ALIAS, **BRIEFLY))
            assert not any(model["loaded"] for model in await client.models())
            assert not turn.done()
            assert await client.wake(ALIAS) is None
            assert (await turn).finish == "length"
            assert [model["name"] for model in await client.models() if model["loaded"]] == [ALIASED]

    asyncio.run(main())
