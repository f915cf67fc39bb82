"""The openai package, pydantic-ai and LangChain at their default settings, on Granite."""

import asyncio
import json
import os
import tempfile
from pathlib import Path

import openai
import pydantic
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic_ai import Agent, NativeOutput

from support.daemon import Daemon
from support.gateway import serving
from support.models import granite_model_path
from support.turns import CAPITAL, WEATHER_TOOL

OSLO = "What is the weather in Oslo?"
ADA = "Ada is 36 years old. Give her name and age."


class Person(pydantic.BaseModel):
    """A person's name and age."""

    name: str
    age: int


class Weather(pydantic.BaseModel):
    city: str
    celsius: int


def get_weather(city: str) -> dict[str, int]:
    """Get the current weather in a city."""
    return {"celsius": 17 if city == "Oslo" else 0}


@pytest.fixture(scope="module")
def daemon():
    with tempfile.TemporaryDirectory(prefix="llmuxd-") as root:
        daemon = Daemon(Path(root), granite_model_path(), memory="400M")
        try:
            yield daemon.start()
        finally:
            daemon.kill()


@pytest.fixture(scope="module", autouse=True)
def gateway(daemon):
    """Every client finds it through the environment, and none reports to anywhere else."""
    with serving(daemon) as gateway, pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_", "LOGFIRE_", "OTEL_")):
                patch.delenv(name)
        patch.setenv("OPENAI_BASE_URL", gateway.url)
        patch.setenv("OPENAI_API_KEY", "unused")
        patch.setenv("LANGSMITH_TRACING", "false")
        patch.setenv("no_proxy", "127.0.0.1")
        yield gateway


@pytest.fixture
def client():
    with openai.OpenAI() as client:
        yield client


def chat(client, question=OSLO, **options):
    messages = [{"role": "user", "content": question}] if isinstance(question, str) else question
    return client.chat.completions.create(model="granite", messages=messages, **options)


def test_chat_calls_a_tool_and_uses_its_result(client):
    [choice] = chat(client, tools=[WEATHER_TOOL]).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})

    chunks = chat(client, tools=[WEATHER_TOOL], stream=True)
    [streamed] = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
    assert streamed.function.to_dict() == call.function.to_dict()

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    messages = [{"role": "user", "content": OSLO}, choice.message, result]
    assert "17" in chat(client, messages, tools=[WEATHER_TOOL]).choices[0].message.content


def test_responses_streams_a_call_and_uses_its_result(client):
    request = {"model": "granite", "tools": [{"type": "function", **WEATHER_TOOL["function"]}]}
    with client.responses.stream(**request, input=OSLO) as stream:
        arguments = "".join(event.delta for event in stream if event.type.endswith("arguments.delta"))
        [call] = stream.get_final_response().output
    assert (call.name, call.arguments, json.loads(arguments)) == ("get_weather", arguments, {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": '{"celsius": 17}'}
    conversation = [{"role": "user", "content": OSLO}, call, result]
    assert "17" in client.responses.create(**request, input=conversation).output_text


def test_a_tool_that_may_not_be_called_gives_words(client):
    [choice] = chat(client, tools=[WEATHER_TOOL], tool_choice="none", max_tokens=12).choices
    assert choice.message.content.strip() and "tool_call" not in choice.message.content
    assert not choice.message.tool_calls


TIME_TOOL = {"type": "function", "function": {"name": "get_time", "description": "Get the time."}}
ONLY_TIME = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TIME_TOOL]}}


@pytest.mark.parametrize(
    ("options", "called"),
    [
        ({}, ["get_weather", "get_weather"]),
        ({"parallel_tool_calls": False}, ["get_weather"]),
        ({"tool_choice": {"type": "function", "function": {"name": "get_weather"}}}, ["get_weather"]),
        ({"tool_choice": ONLY_TIME, "parallel_tool_calls": False}, ["get_time"]),
    ],
)
def test_which_tools_are_called_and_how_often(client, options, called):
    question = "What is the weather in Oslo and in Rome?"
    [choice] = chat(client, question, tools=[WEATHER_TOOL, TIME_TOOL], **options).choices
    assert [call.function.name for call in choice.message.tool_calls] == called
    assert choice.finish_reason == "tool_calls"


def test_a_number_that_is_moved_to_its_bound_is_named(client):
    schema = {
        "type": "object",
        "properties": {"zoom": {"type": "integer", "maximum": 20}},
        "required": ["zoom"],
    }
    tools = [{"type": "function", "name": "set_zoom", "parameters": schema}]
    request = {"model": "granite", "input": "Zoom to 50x.", "tools": tools, "tool_choice": "required"}
    response = client.responses.create(**request)
    assert json.loads(response.output[0].arguments) == {"zoom": 20}
    assert response.adjusted == ["/tool_calls/0/arguments/zoom"]
    *_, last = chat(client, request["input"], tools=tools, tool_choice="required", stream=True)
    assert last.adjusted == chat(client, request["input"], tools=tools).adjusted == response.adjusted


@pytest.mark.parametrize("model", ["openai:granite", "openai-chat:granite"])
class TestPydanticAi:
    def test_words(self, model):
        agent = Agent(model, instructions="Be brief.")
        assert "Paris" in asyncio.run(agent.run(CAPITAL)).output

    def test_a_streamed_round_trip(self, model):
        async def pieces():
            async with Agent(model, tools=[get_weather]).run_stream(OSLO) as run:
                return [piece async for piece in run.stream_text(delta=True)]

        assert "17" in "".join(asyncio.run(pieces()))

    @pytest.mark.parametrize("output", [Person, NativeOutput(Person)], ids=["by tool", "by schema"])
    def test_structured_output(self, model, output):
        assert asyncio.run(Agent(model, output_type=output).run(ADA)).output == Person(name="Ada", age=36)

    @pytest.mark.parametrize("output", [Weather, NativeOutput(Weather)], ids=["by tool", "by schema"])
    def test_tools_with_structured_output(self, model, output):
        # Left to itself, Granite is near a tie between answering and asking for the weather again.
        steps = "Call get_weather once. When you have its result, give the final result."
        agent = Agent(model, tools=[get_weather], output_type=output, instructions=steps)
        assert asyncio.run(agent.run(OSLO)).output == Weather(city="Oslo", celsius=17)


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
class TestLangChain:
    @pytest.fixture
    def model(self, options):
        return ChatOpenAI(model="granite", **options)

    def test_words_whole_and_streamed(self, model):
        messages = [("system", "Be brief."), ("human", CAPITAL)]
        assert "Paris" in model.invoke(messages).text
        assert "Paris" in "".join(chunk.text for chunk in model.stream(messages))

    def test_a_round_trip(self, model):
        assert "17" in self.round_trip(model.bind_tools([get_weather])).text

    @pytest.mark.parametrize("method", [{}, {"method": "function_calling"}], ids=["by schema", "by tool"])
    def test_structured_output(self, model, method):
        assert model.with_structured_output(Person, **method).invoke(ADA) == Person(name="Ada", age=36)

    def test_tools_with_structured_output(self, model):
        answer = self.round_trip(model.bind_tools([get_weather], response_format=Weather, strict=True))
        assert Weather.model_validate_json(answer.text) == Weather(city="Oslo", celsius=17)

    @staticmethod
    def round_trip(model):
        asked = model.invoke(OSLO)
        [call] = asked.tool_calls
        return model.invoke([HumanMessage(OSLO), asked, tool(get_weather).invoke(call)])
