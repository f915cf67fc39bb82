"""`llmuxctl gateway` on the real daemon, driven by the official openai package."""

import contextlib
import http.client
import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest

from llmuxd.tools.gateway.chat_request import read_chat_request
from llmuxd.tools.gateway.server import MAX_REQUESTS
from support.daemon import wait_until
from support.models import granite_model_path
from support.turns import CAPITAL, ENDLESS, WEATHER_TOOL, count_turns, is_running_a_turn

LLMUXCTL = Path(sys.executable).with_name("llmuxctl")
COMPLETIONS = "/v1/chat/completions"
QUESTION = {"model": "any", "messages": [{"role": "user", "content": CAPITAL}], "temperature": 0}


class Gateway:
    def __init__(self, port):
        self.port = port

    def openai(self, key="none"):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=http_client)

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, payload, headers or {})
        return contextlib.closing(connection)

    def fetch(self, *request, **options):
        with self.send(*request, **options) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()


def launcher_after(prelude):
    program = f"import sys; {prelude}; from llmuxd.tools.ctl.main import main; sys.exit(main())"
    return sys.executable, "-c", program


@contextlib.contextmanager
def serving(daemon, *options, launcher=(LLMUXCTL,)):
    command = [*launcher, "--socket", daemon.socket, "gateway", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = process.stderr.readline()
            assert "http://127.0.0.1:" in announcement
            yield Gateway(int(announcement.rsplit(":", 1)[1].split("/")[0]))
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


@pytest.fixture(scope="module")
def gateway(daemon):
    with serving(daemon) as gateway:
        yield gateway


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


def test_a_tool_is_called_and_its_result_is_used(start_daemon):
    with serving(start_daemon(granite_model_path(), memory="420M")) as gateway, gateway.openai() as client:
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        request = {"model": "any", "messages": messages, "tools": [WEATHER_TOOL], "max_tokens": 60}
        [choice] = client.chat.completions.create(**request).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Oslo"})

        named = {"type": "function", "function": {"name": "get_weather"}}
        chunks = client.chat.completions.create(**request, tool_choice=named, stream=True)
        [streamed] = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or []]
        assert (streamed.function.name, streamed.function.arguments) == (
            "get_weather",
            call.function.arguments,
        )

        messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}]
        assert "17" in client.chat.completions.create(**request).choices[0].message.content


def test_models_and_metrics(gateway, daemon):
    with gateway.openai() as client, daemon.client() as direct:
        [model] = client.models.list()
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
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "\ud800"}}}},
            "surrogate",
        ),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER_TOOL], "response_format": {"type": "json_object"}}, "under response_format"),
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
        (COMPLETIONS, None, 405),
        ("/v1/embeddings", b"{}", 404),
    ],
    ids=["not JSON", "deep", "large", "GET", "unknown path"],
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


def send_half_a_body(gateway):
    return gateway.send(COMPLETIONS, b"{", {"Content-Length": "2"})


def test_one_request_too_many_is_busy_until_the_others_leave(gateway):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(send_half_a_body(gateway)) for _ in range(MAX_REQUESTS + 1)]
        by_socket = {connection.sock: connection for connection in stalled}
        [answered] = select.select(by_socket, [], [], 60)[0]
        response = by_socket[answered].getresponse()
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert json.load(response)["error"]["code"] == "busy"
    wait_until(lambda: gateway.fetch("/v1/models")[0] == 200)


def test_a_body_that_never_arrives_is_given_up(daemon):
    launcher = launcher_after("from llmuxd.tools.gateway import server; server.BODY_TIMEOUT_S = 0.05")
    with serving(daemon, launcher=launcher) as gateway, send_half_a_body(gateway) as connection:
        response = connection.getresponse()
        assert (response.status, json.load(response)["error"]["code"]) == (408, "timeout")


def test_a_value_that_the_daemon_refuses_is_named_in_param(completions):
    with pytest.raises(openai.BadRequestError) as caught:
        completions.create(**QUESTION, top_p=2)
    assert caught.value.param == "top_p"


def test_tool_results_reach_the_model_in_the_order_of_their_calls():
    calls = [{"id": id, "function": {"name": "f"}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": id} for id in "ba"]
    body = {"messages": [{"role": "assistant", "tool_calls": calls}, *results, *QUESTION["messages"]]}
    messages = read_chat_request(json.dumps(body).encode()).params["messages"]
    assert [message["text"] for message in messages] == ["", "a", "b", CAPITAL]


def test_it_reports_a_lost_daemon_and_finds_the_next(start_daemon, smol_model):
    daemon = start_daemon(smol_model)
    with serving(daemon) as gateway, gateway.openai() as client:
        chunks = client.chat.completions.create(**QUESTION, stream=True, extra_body=ENDLESS)
        daemon.kill()
        with pytest.raises(openai.APIError, match="connection to llmuxd was lost"):
            list(chunks)
        daemon.start()
        assert client.chat.completions.create(**QUESTION, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "LocalHost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_drive_it(gateway, headers, expected):
    assert gateway.fetch(COMPLETIONS, QUESTION | {"max_tokens": 1}, headers)[0] == expected


def test_a_key_guards_every_path(daemon, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame \r\n")
    with serving(daemon, "--key-file", tmp_path / "key") as gateway:
        with gateway.openai("sesam") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert gateway.fetch("/metrics")[0] == 401
        assert gateway.fetch("/metrics", headers={"Authorization": "Bearer \xe9"})[0] == 401
        assert (
            gateway.fetch("/metrics", headers={"Authorization": "Bearer sesame", "Host": "board"})[0] == 200
        )


def refusal(daemon, *options, launcher=(LLMUXCTL,)):
    env = {name: value for name, value in os.environ.items() if name != "LLMUXD_GATEWAY_KEY"}
    command = [*launcher, "--socket", daemon.socket, "gateway", *options]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode
    [line] = done.stderr.splitlines()
    return line


def test_reasons_for_not_starting(daemon, gateway, tmp_path):
    (tmp_path / "empty").write_text("\n")
    assert "give a key" in refusal(daemon, "--host", "0.0.0.0", "--port", "0")
    assert "one line" in refusal(daemon, "--key-file", tmp_path / "empty", "--port", "0")
    assert "cannot listen" in refusal(daemon, "--port", str(gateway.port))
    launcher = launcher_after("sys.modules['aiohttp'] = None")
    assert "-m pip install 'aiohttp" in refusal(daemon, "--port", "0", launcher=launcher)
