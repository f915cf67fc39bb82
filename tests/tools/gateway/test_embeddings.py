"""`/v1/embeddings`, on a daemon whose default model is an embedding model."""

import json

import openai
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from support.gateway import COMPLETIONS, QUESTION, serving
from support.models import minilm_model_path

EMBEDDINGS = "/v1/embeddings"
TEXTS = ["The cat sat on the mat.", "温度 🌡", ""]


@pytest.fixture(scope="module")
def gateway(minilm_daemon):
    with serving(minilm_daemon) as gateway:
        yield gateway


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 384, "user": "me"}])
def test_the_openai_package_gets_the_daemons_vectors(gateway, minilm_daemon, options):
    with gateway.openai() as client, minilm_daemon.client() as direct:
        answer = client.embeddings.create(model="text-embedding-3-small", input=TEXTS, **options)
        expected = direct.call("embed", texts=TEXTS)
    assert (answer.model, [entry.index for entry in answer.data]) == (minilm_model_path().stem, [0, 1, 2])
    for entry, vector in zip(answer.data, expected["vectors"], strict=True):
        assert entry.embedding == pytest.approx(vector, abs=1e-6)
    assert answer.usage.total_tokens == answer.usage.prompt_tokens == expected["usage"]["prompt_tokens"]


def test_base64_is_sent_only_when_asked_for(gateway):
    for options, kind in (({}, list), ({"encoding_format": "base64"}, str)):
        [entry] = json.loads(gateway.fetch(EMBEDDINGS, {"input": "one string"} | options)[1])["data"]
        assert type(entry["embedding"]) is kind


def test_langchain_finds_a_text_among_more_than_the_daemon_takes_at_once(gateway):
    with openai.DefaultHttpxClient(trust_env=False) as http_client:
        embeddings = OpenAIEmbeddings(
            base_url=gateway.url, api_key="none", check_embedding_ctx_length=False, http_client=http_client
        )
        texts = [*(f"note {number}" for number in range(300)), TEXTS[0]]
        [found] = InMemoryVectorStore.from_texts(texts, embeddings).similarity_search("a kitten", k=1)
    assert found.page_content == TEXTS[0]


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"input": [1, 2]}, "input", "check_embedding_ctx_length=False"),
        ({"input": [[1, 2]]}, "input", "token ids"),
        ({"input": []}, "input", "at least one"),
        ({"input": None}, "input", "must be a string"),
        ({"input": ["a", None]}, "input[1]", "must be a string"),
        ({"input": ["a"] * 2049}, "input", "limit of 2048"),
        ({"input": ["a"] * 256 + ["word " * 600]}, "input[256]", "has 602 tokens"),
        ({"input": "\ud800"}, None, "surrogate"),
        ({"dimensions": 256}, "dimensions", "must be 384"),
        ({"dimensions": True}, "dimensions", "integer"),
        ({"encoding_format": ["int8"]}, "encoding_format", "float or base64"),
        ({"priority": "now"}, "priority", "interactive"),
        ({"truncate": True}, "truncate", "not supported"),
    ],
)
def test_what_is_refused_is_named(gateway, body, param, words):
    status, answer = gateway.fetch(EMBEDDINGS, {"input": "hello"} | body)
    error = json.loads(answer)["error"]
    assert (status, error["param"]) == (400, param)
    assert words in error["message"]


def test_chat_needs_a_chat_models_name_here(gateway):
    status, answer = gateway.fetch(COMPLETIONS, QUESTION)
    assert (status, "embedding" in json.loads(answer)["error"]["message"]) == (400, True)
    assert "Paris" in gateway.fetch(COMPLETIONS, QUESTION | {"model": "smollm2", "max_tokens": 12})[1]
    with gateway.openai() as client:
        assert [model.id for model in client.models.list()][1:] == [minilm_model_path().stem]
        with pytest.raises(openai.BadRequestError, match="chat"):
            client.embeddings.create(model="smollm2", input="hello")
