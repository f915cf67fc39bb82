"""`embed` on the wire."""

import math
import struct

import pytest


def test_vectors_have_unit_length_in_either_encoding(wire):
    texts = ["A cat sleeps.", "A kitten naps.", "Interest rates rose.", ""]
    result = wire.call("embed", texts=texts)
    cat, kitten, rates, _ = vectors = result["vectors"]
    assert [math.hypot(*vector) for vector in vectors] == pytest.approx([1] * 4, abs=1e-5)
    assert math.sumprod(cat, kitten) > math.sumprod(cat, rates) + 0.4
    assert result["usage"] == {
        "prompt_tokens": sum(wire.call("embed", texts=[text])["usage"]["prompt_tokens"] for text in texts)
    }
    packed = wire.call("embed", texts=texts, encoding="float32")["vectors"]
    assert [list(struct.unpack("<384f", each)) for each in packed] == vectors
    assert wire.call("embed", texts=[]) == {"vectors": [], "usage": {"prompt_tokens": 0}}


def test_the_most_texts_fit_in_the_least_buffers(wire):
    assert len(wire.call("embed", texts=["a"] * 256)["vectors"]) == 256
    assert wire.refusal("embed", texts=["a"] * 257)["limit"] == 256


def test_a_long_text_is_refused_with_its_counts(wire):
    error = wire.refusal("embed", texts=["short", "word " * 300])
    assert (error["code"], error["index"], error["asked"], error["limit"]) == ("too_large", 1, 302, 256)


@pytest.mark.parametrize(
    ("method", "params", "parameter"),
    [
        ("embed", {"texts": "one"}, "texts"),
        ("embed", {"texts": ["a"], "encoding": ["float"]}, "encoding"),
        ("collection.put", {"name": "", "items": []}, "name"),
        ("collection.put", {"name": "a", "items": ["text"]}, "items[0]"),
        ("collection.put", {"name": "a", "items": [{"text": "a"}, {"label": "b"}]}, "items[1].text"),
        ("collection.put", {"name": "a", "items": [{"text": "a", "id": 7}]}, "items[0].id"),
        ("collection.classify", {"name": "a", "text": "a", "threshold": 50}, "threshold"),
        ("collection.search", {"name": "a", "text": "a", "limit": 0}, "limit"),
        ("collection.remove", {"name": "a", "ids": "a"}, "ids"),
    ],
)
def test_a_bad_parameter_is_named(wire, method, params, parameter):
    error = wire.refusal(method, **params)
    assert (error["code"], error["parameter"]) == ("invalid_request", parameter)


def test_an_interactive_call_passes_a_background_one_and_deadlines_run(wire):
    texts = ["word " * 200] * 200
    slow = wire.send("embed", texts=texts, encoding="float32", priority="background", timeout_ms=1000)
    assert wire.call("embed", texts=["now"], priority="interactive")["vectors"]
    assert len(wire.received) == 1
    assert wire.error(slow)["code"] == "timeout"
