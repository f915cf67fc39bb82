"""Which of the daemon's models answers."""

import json

import openai
import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_adapter
from support.gateway import COMPLETIONS, QUESTION, serving
from support.models import minilm_model_path
from support.shelf import ALIAS, ALIASED, BRIEFLY, add_model, loaded
from support.turns import CAPITAL, WEATHER_TOOL

PLAIN_TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}"


@pytest.fixture
def gateway(shelf):
    with serving(shelf) as gateway:
        yield gateway


def ask(gateway, model, **options):
    status, body = gateway.fetch(COMPLETIONS, QUESTION | BRIEFLY | {"model": model} | options)
    answer = json.loads(body)
    if status != 200:
        return status, answer["error"]["code"]
    return answer["model"], answer["choices"][0]["message"]["content"]


def test_a_known_name_selects_and_any_other_means_the_default(gateway):
    default, other = ask(gateway, "main"), ask(gateway, ALIASED)
    assert (default[0], other[0], default[1] != other[1]) == ("main", ALIASED, True)
    assert ask(gateway, ALIAS) == ask(gateway, ALIAS.upper()) == other
    for unknown in ("gpt-4o", "", None, 7, ["main"], f"../models/{ALIASED}", "x" * 5000, "\ud800"):
        assert ask(gateway, unknown) == default
    with gateway.openai() as client:
        chunks = client.chat.completions.create(**QUESTION | BRIEFLY | {"model": ALIAS}, stream=True)
        assert {chunk.model for chunk in chunks} == {ALIASED}
        response = client.responses.create(model=ALIAS, input=CAPITAL, temperature=0, max_output_tokens=12)
        assert (response.model, response.output_text) == other


def test_the_list_follows_the_directory_and_wakes_nothing(gateway, shelf):
    with gateway.openai() as client, shelf.client() as direct:
        direct.sleep()
        assert [model.id for model in client.models.list()] == ["main", ALIASED]
        assert client.models.retrieve(ALIAS).id == ALIASED
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("{added} 温")
        add_model(shelf, "{added} 温", seed=2)
        assert client.models.retrieve("{added} 温").id == "{added} 温"
        assert (gateway.fetch("/metrics")[0], loaded(direct)) == (200, set())
    assert ask(gateway, "{added} 温")[0] == "{added} 温"


def test_each_model_has_its_own_window_and_tools(gateway, shelf):
    add_model(shelf, "plain", chat_template=PLAIN_TEMPLATE)
    long = {"messages": [{"role": "user", "content": "0123456789" * 70}]}
    assert ask(gateway, ALIAS, **long) == (400, "context_length_exceeded")
    assert ask(gateway, "plain", tools=[WEATHER_TOOL]) == (400, "invalid_request")
    assert ask(gateway, "main", tools=[WEATHER_TOOL], **long)[0] == "main"


def test_a_model_that_can_never_fit_is_not_tried_again(start_daemon, tiny_model, smol_model):
    daemon = start_daemon(tiny_model(), model_dir=smol_model.parent, memory="120M")
    with serving(daemon) as gateway, gateway.send(COMPLETIONS, QUESTION | {"model": "smollm2"}) as sent:
        response = sent.getresponse()
        assert (response.status, response.headers["X-Should-Retry"]) == (503, "false")
        assert json.load(response)["error"]["code"] == "out_of_memory"


def test_a_model_that_cannot_load_and_a_hold_have_their_statuses(gateway, shelf):
    add_model(shelf, "cut")
    path = shelf.options["model_dir"] / "cut.gguf"
    path.write_bytes(path.read_bytes()[:-50_000])
    assert ask(gateway, "cut") == (400, "invalid_request")
    with shelf.client() as camera:
        camera.sleep(hold=True)
        assert ask(gateway, "main", timeout_ms=50) == (504, "timeout")
    assert ask(gateway, "main")[0] == "main"


def test_an_adapters_name_selects_it_and_shows_it_no_schema(gateway, shelf):
    write_tiny_adapter(shelf.options["model_dir"] / "tuned.gguf")
    schema = {"enum": ["on", "off"]}
    messages = [{"role": "user", "text": CAPITAL}]
    with shelf.client() as direct, gateway.openai() as client:
        expected = direct.generate(messages, adapter="tuned", **BRIEFLY)
        assert ask(gateway, "Tuned") == ("tuned", expected.text)
        assert expected.text != ask(gateway, "main")[1]
        request = QUESTION | {"model": "tuned", "extra_body": {"json_schema": schema}}
        answer = client.chat.completions.create(**request)
        assert json.loads(answer.choices[0].message.content) in schema["enum"]
        assert (answer.usage.prompt_tokens, 0 <= answer.confidence <= 1) == (
            expected.usage["prompt_tokens"],
            True,
        )
        assert [model.id for model in client.models.list()] == ["main", ALIASED, "tuned"]


def test_embeddings_use_the_only_embedding_model(gateway, shelf):
    status, answer = gateway.fetch("/v1/embeddings", {"input": "hello"})
    assert (status, "embedding model" in answer) == (404, True)
    (shelf.options["model_dir"] / "vectors.gguf").symlink_to(minilm_model_path())
    assert json.loads(gateway.fetch("/v1/embeddings", {"input": "hello"})[1])["model"] == "vectors"
