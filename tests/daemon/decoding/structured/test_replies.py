"""Structured replies from the real daemon."""

import collections
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from jsonschema import Draft202012Validator

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench.side_by_side import COMMAND_SCHEMA
from support.schemas import random_schema
from support.turns import WEATHER_TOOL

HELLO = [{"role": "user", "text": "hello"}]
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}


@pytest.fixture
def tiny(start_daemon, tiny_model):
    return start_daemon(tiny_model())


def test_a_thousand_replies_over_generated_schemas_are_valid(tiny):
    def finish_of(seed):
        schema, _ = random_schema(random.Random(seed), bounded=True)
        with tiny.client() as client:
            reply = client.generate(HELLO, json_schema=schema, temperature=2, seed=seed, max_tokens=1500)
        assert Draft202012Validator(schema).is_valid(json.loads(reply.text)), (schema, reply.text)
        return reply.finish

    with ThreadPoolExecutor(4) as pool:
        assert collections.Counter(pool.map(finish_of, range(1000))) == {"stop": 1000}


@pytest.mark.parametrize("jump_forward", [True, False])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "integer", "minimum": 1, "maximum": 10}, set(range(1, 11))),
        ({"enum": ["on", "online"]}, {"on", "online"}),
    ],
)
def test_forced_text_leaves_every_value_reachable(start_daemon, tiny_model, jump_forward, schema, values):
    options = {"json_schema": schema, "temperature": 100, "top_k": 0, "top_p": 1, "min_p": 0}
    with start_daemon(tiny_model(), jump_forward=jump_forward).client() as client:
        assert {
            json.loads(client.generate(HELLO, seed=seed, **options).text) for seed in range(200)
        } == values


def test_bad_grammars_fail_alone_and_stay_out_of_the_log(tiny):
    with tiny.client() as client:
        for grammar in [
            "root ::= private",
            'root ::= root "private" | "a"',
            'root ::= "private"{99999999999}',
            'root ::= "private" x\nx ::= "a" x "b" | "a" x "c" | "a"{30}',
        ]:
            with pytest.raises(LlmuxdError, match=r"invalid_request|too_large"):
                client.generate(HELLO, grammar=grammar)
        with pytest.raises(LlmuxdError, match="loops"):
            client.generate(HELLO, json_schema={"$ref": "#"})
        assert client.generate(HELLO, grammar='root ::= "{"')[:2] == ("{", "stop")
        endless = client.generate(HELLO, grammar='root ::= "a"{1000000}', max_tokens=20)
        assert (endless.finish, endless.usage["completion_tokens"]) == ("length", 20)
    assert "private" not in tiny.log()


@pytest.mark.parametrize("text", ["温度🌡️한글", "a<|im_end|>b <tool_call>", "  two\n\nlines "])
def test_forced_text_arrives_exactly(daemon, text):
    with daemon.client() as client:
        stream = client.stream(HELLO, grammar=f"root ::= {json.dumps(text, ensure_ascii=False)}")
        assert "".join(stream) == stream.reply.text == text
        assert stream.reply.finish == "stop"


def test_a_grammar_leaves_the_answer_to_the_model(daemon):
    with daemon.client() as client, client.open() as session:
        reply = session.chat(
            "What is the capital of France?", grammar='root ::= "The capital of France is " [A-Z] [a-z]+ "."'
        )
    assert reply.text == "The capital of France is Paris."


def test_json_ends_at_its_closing_brace_and_a_turn_can_override_the_session(daemon):
    with daemon.client() as client, client.open("Be brief.", json_schema=SWITCH) as session:
        reply = session.chat("hello")
        assert reply.finish == "stop"
        assert re.fullmatch(r'\{"on":(true|false)\}', reply.text)
        assert session.chat("hello", json_schema={"const": [1]}).text == "[1]"
        assert session.chat("hello", max_tokens=2).finish == "length"


def test_a_stop_string_cannot_pass_off_half_a_value_as_finished(daemon):
    with daemon.client() as client:
        reply = client.generate(HELLO, json_schema=SWITCH, stop=[":"])
        assert (reply.finish, list(json.loads(reply.text))) == ("stop", ["on"])
        with pytest.raises(LlmuxdError, match=r"invalid_request.*stop"):
            client.generate(HELLO, grammar='root ::= "a:b"', stop=[":"])


def test_choose_scores_options_without_changing_the_history(daemon):
    with daemon.client() as client, client.open("Answer with one word.") as session:
        history = session.history()
        options = ["Par", "Berlin", "Paris", "Paris Hilton and all of her many friends"]
        choice = session.choose("What is the capital of France?", options)
        assert (choice.choice, choice.index) == ("Paris", 2)
        assert sum(choice.probabilities) == pytest.approx(1)
        assert session.history() == history


def test_a_template_without_tools_says_so(daemon):
    with daemon.client() as client, pytest.raises(LlmuxdError, match="template"):
        client.open(tools=[WEATHER_TOOL])


def test_keys_and_punctuation_take_no_steps_of_their_own(daemon):
    system = f"Turn each home command into JSON that follows this schema: {json.dumps(COMMAND_SCHEMA)}"
    with daemon.client() as client:
        for command in ("Office fan off.", "Turn the kitchen light on.", "Please lower the office blinds."):
            with client.open(system) as session:
                before = client.status()["scheduler"]["steps"]
                reply = session.chat(command, json_schema=COMMAND_SCHEMA)
                steps = client.status()["scheduler"]["steps"] - before
    assert list(json.loads(reply.text)) == list(COMMAND_SCHEMA["properties"])
    # One for each field, and at most two for a layout that was not the one expected.
    assert steps <= 6
