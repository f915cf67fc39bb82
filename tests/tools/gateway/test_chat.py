"""Chat completions on the real daemon, driven by the official openai package."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.daemon import wait_until
from support.gateway import COMPLETIONS, QUESTION, RESPONSES, serving
from support.turns import CAPITAL, ENDLESS, WEATHER_TOOL, count_turns, is_running_a_turn


@pytest.fixture
def completions(gateway):
    with gateway.openai() as client:
        yield client.chat.completions


def test_a_completion_and_its_cached_repeat(completions):
    first, second = (completions.create(**QUESTION, max_tokens=20, n=1, seed=-1, user="u") for _ in range(2))
    assert "Paris" in first.choices[0].message.content
    assert first.usage.total_tokens == first.usage.prompt_tokens + first.usage.completion_tokens
    assert second.usage.prompt_tokens_details.cached_tokens >= second.usage.prompt_tokens - 1


def test_streaming_with_usage(completions):
    chunks = list(
        completions.create(
            **QUESTION, max_completion_tokens=5, stream=True, stream_options={"include_usage": True}
        )
    )
    *pieces, ending, usage = chunks
    assert pieces[0].choices[0].delta.role == "assistant"
    assert len(pieces) > 1
    assert "".join(piece.choices[0].delta.content for piece in pieces).startswith("The capital of France")
    assert (ending.choices[0].finish_reason, usage.choices, usage.usage.completion_tokens) == (
        "length",
        [],
        5,
    )
    assert len({chunk.id for chunk in chunks}) == 1


def test_content_parts_the_developer_role_and_a_lone_stop_string(completions):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": CAPITAL}]},
    ]
    [choice] = completions.create(**QUESTION | {"messages": messages}, stop=" France").choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of", "stop")


def test_response_formats(completions):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        certain: bool

    assert isinstance(completions.parse(**QUESTION, response_format=Answer).choices[0].message.parsed, Answer)
    [choice] = completions.create(**QUESTION, response_format={"type": "json_object"}, max_tokens=6).choices
    assert choice.message.content.startswith("{")


def test_models_and_metrics(gateway, daemon):
    with gateway.openai() as client, daemon.client() as direct:
        model, *_ = client.models.list()
        assert client.models.retrieve(model.id).id == direct.hello()["model"]
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("another")
    status, text = gateway.fetch("/metrics")
    assert status == 200
    assert "# TYPE llmuxd_" in text


@pytest.mark.parametrize("stream", [False, True])
def test_an_overlong_prompt_has_the_code_that_frameworks_look_for(completions, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        completions.create(model="any", messages=[{"role": "user", "content": "1" * 20_000}], stream=stream)
    assert caught.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 2}, "n is supported only as 1"),
        ({"audio": {}}, "audio"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"max_tokens": 10**30}, "cannot be sent"),
        ({"stream": "yes"}, "stream"),
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": ["user"]}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "cannot be sent"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only parts of type text"),
        (
            {
                "messages": [
                    {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]}
                ]
            },
            "arguments",
        ),
        ({"response_format": {"type": "json_schema", "json_schema": {"type": "object"}}}, "field 'schema'"),
        ({"response_format": {"type": "json_object", "properties": {}}}, "'properties'"),
        ({"response_format": {"schema": {}}, "guided_json": {"type": "null"}}, "differs"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        ({"functions": [{"name": "f"}]}, "use tools"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0].function_call"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"tools": [WEATHER_TOOL], "tool_choice": {"function": {"name": "other"}}}, "'other'"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "\ud800"}}}},
            "surrogate",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER_TOOL], "grammar": 'root ::= "a"'}, "under a grammar"),
    ],
)
def test_a_bad_request_names_its_fault(gateway, change, named):
    status, text = gateway.fetch(COMPLETIONS, QUESTION | change)
    error = json.loads(text)["error"]
    assert (status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"]


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (COMPLETIONS, b"\xff{", 400),
        (COMPLETIONS, b"[" * 100_000, 400),
        (COMPLETIONS, b" " * (2**20 + 1), 413),
        (RESPONSES, b"[" + b"{}," * 300_000 + b"{}]", 413),
        (COMPLETIONS, None, 405),
        ("/v1/moderations", b"{}", 404),
    ],
    ids=["not JSON", "deep", "large", "many values", "GET", "unknown path"],
)
def test_every_refusal_has_the_shape_of_openai(gateway, path, body, expected):
    status, text = gateway.fetch(path, body)
    assert (status, set(json.loads(text)["error"])) == (expected, {"message", "type", "param", "code"})


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_aborts_its_turn(gateway, daemon, stream):
    before = count_turns(daemon, "aborted")
    with gateway.send(COMPLETIONS, QUESTION | ENDLESS | {"stream": stream}):
        wait_until(lambda: is_running_a_turn(daemon))
    wait_until(lambda: count_turns(daemon, "aborted") == before + 1)


def test_a_value_that_the_daemon_refuses_is_named_in_param(completions):
    with pytest.raises(openai.BadRequestError) as caught:
        completions.create(**QUESTION, top_p=2)
    assert caught.value.param == "top_p"


def test_it_reports_a_lost_daemon_and_finds_the_next(start_daemon, smol_model):
    daemon = start_daemon(smol_model)
    with serving(daemon) as gateway, gateway.openai() as client:
        chunks = client.chat.completions.create(**QUESTION, stream=True, extra_body=ENDLESS)
        events = client.responses.create(model="any", input=CAPITAL, stream=True, extra_body=ENDLESS)
        daemon.kill()
        for stream in (chunks, events):
            with pytest.raises(openai.APIError, match="connection to llmuxd was lost"):
                list(stream)
        daemon.start()
        assert client.chat.completions.create(**QUESTION, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    "path", ["/", "/v1/completions", "/chat/completions", "/v1/responses/resp_1", RESPONSES]
)
def test_a_path_that_is_not_served_says_what_is(gateway, path):
    message = json.loads(gateway.fetch(path)[1])["error"]["message"]
    assert message.startswith(f"GET {path} is not served")
    assert "POST /v1/chat/completions, POST /v1/responses, POST /v1/embeddings, GET /v1/models" in message
    assert "GET /v1/models/{name}," in message


@pytest.mark.parametrize("stream", [False, True])
def test_an_expired_deadline_is_not_retried(gateway, daemon, stream):
    before = count_turns(daemon, "timeout")
    messages = [{"role": "user", "content": f"{stream} " + "1" * 900}]
    with gateway.openai(max_retries=2) as client, pytest.raises(openai.InternalServerError) as caught:
        client.chat.completions.create(
            model="any", messages=messages, stream=stream, extra_body={"timeout_ms": 1}
        )
    assert (caught.value.code, count_turns(daemon, "timeout")) == ("timeout", before + 1)


ONLY_SEVEN = {
    "type": "object",
    "properties": {"n": {"const": 7}},
    "required": ["n"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "change",
    [
        {"response_format": {"type": "json_object", "schema": ONLY_SEVEN}},
        {"response_format": {"type": "json_object", "json_schema": {"schema": ONLY_SEVEN}}},
        {"response_format": {"type": "json_schema", "schema": ONLY_SEVEN}},
        {"response_format": {"type": "json_object"}, "json_schema": ONLY_SEVEN},
        {"guided_json": json.dumps(ONLY_SEVEN)},
        {"structured_outputs": {"choice": ['{"n": 7}']}},
    ],
)
def test_a_schema_is_enforced_wherever_it_is_put(completions, change):
    assert json.loads(completions.create(**QUESTION, extra_body=change).choices[0].message.content) == {
        "n": 7
    }


@pytest.mark.parametrize(
    "change",
    [
        {"max_tokens": -1, "top_k": -1, "stop": ["", " is"]},
        {"n_predict": -2, "cache_prompt": True, "typical_p": 1.0, "mirostat": 0, "grammar": ""},
        {"options": {"num_predict": -1, "num_ctx": 4096, "top_k": 0}, "keep_alive": "5m", "think": False},
        {"repetition_penalty": 1.0, "chat_template_kwargs": {"enable_thinking": False}, "best_of": 1},
        {"prompt_cache_retention": "24h", "reasoning_effort": "none", "verbosity": "medium", "tools": []},
    ],
)
def test_what_users_of_other_servers_send_is_accepted(completions, change):
    [choice] = completions.create(**QUESTION, extra_body={"stop": " is"} | change).choices
    assert (choice.message.content, choice.finish_reason) == ("The capital of France", "stop")


def test_a_stop_beside_a_schema_does_not_cut_the_value(completions):
    response_format = {"type": "json_object", "schema": ONLY_SEVEN}
    [choice] = completions.create(**QUESTION, response_format=response_format, stop=["7", "}"]).choices
    assert json.loads(choice.message.content) == {"n": 7}


def test_a_seed_of_minus_one_is_random(completions):
    def digits(seed):
        options = {"temperature": 5, "seed": seed, "extra_body": {"grammar": "root ::= [0-9]{12}"}}
        return completions.create(**QUESTION | options).choices[0].message.content

    assert digits(-1) != digits(-1)
    assert digits(1) == digits(1.0)


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_a_penalty_changes_what_is_repeated(completions, penalty):
    def distinct_digits(value):
        options = {penalty: value, "extra_body": {"grammar": "root ::= [0-9]{12}"}}
        return len(set(completions.create(**QUESTION | options).choices[0].message.content))

    assert distinct_digits(2) > distinct_digits(-2)


def test_several_system_messages_may_open_a_conversation(completions):
    rules = [{"role": "system", "content": "Be brief."}, {"role": "developer", "content": "Be kind."}]
    reply = completions.create(**QUESTION | {"messages": rules + QUESTION["messages"]}, max_tokens=12)
    assert "Paris" in reply.choices[0].message.content
