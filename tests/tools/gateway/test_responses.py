"""The Responses API on the real daemon, driven by the official openai package."""

import json
from typing import Literal

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.gateway import RESPONSES
from support.turns import CAPITAL

QUESTION = {"model": "any", "input": CAPITAL, "temperature": 0}


@pytest.fixture
def responses(gateway):
    with gateway.openai() as client:
        yield client.responses


def test_a_response_and_its_output_sent_back(responses):
    first = responses.create(**QUESTION, instructions="Be brief.", metadata={"a": "b"}, store=True)
    Response.model_validate(first.to_dict())
    assert "Paris" in first.output_text
    assert (first.status, first.metadata, first.instructions) == ("completed", {"a": "b"}, "Be brief.")
    conversation = [
        {"role": "user", "content": CAPITAL},
        *first.output,
        {"role": "user", "content": "And of Italy?"},
    ]
    second = responses.create(**QUESTION | {"input": conversation}, instructions="Be brief.")
    assert "Rome" in second.output_text
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens


def test_a_stream_that_is_cut_short_has_every_event_in_order(responses):
    events = list(responses.create(**QUESTION, max_output_tokens=4, stream=True))
    for event in events:
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [kind.removeprefix("response.") for kind in dict.fromkeys(event.type for event in events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "incomplete"),
    ]
    last = events[-1].response
    assert (
        "".join(getattr(event, "delta", "") for event in events)
        == last.output_text
        == "The capital of France"
    )
    assert (last.incomplete_details.reason, last.usage.output_tokens) == ("max_output_tokens", 4)


def test_a_schema_whole_and_streamed(responses):
    class Answer(pydantic.BaseModel):
        city: Literal["Paris"]

    assert responses.parse(**QUESTION, text_format=Answer).output_parsed == Answer(city="Paris")
    with responses.stream(**QUESTION, text_format=Answer) as stream:
        assert stream.get_final_response().output_parsed == Answer(city="Paris")


@pytest.mark.parametrize(
    ("change", "param", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"conversation": "conv_1"}, "conversation", "stores nothing"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt", "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"input": [{"id": "msg_1"}]}, "input[0]", "stores nothing"),
        ({"background": True}, "background", "only as false"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "only as"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", "only function tools"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0]",
            "input_image",
        ),
        ({"input": []}, "input", "at least one"),
        ({"response_format": {"type": "json_object"}}, "response_format", "not supported"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(gateway, change, param, cause):
    status, text = gateway.fetch(RESPONSES, QUESTION | change)
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param)
    assert cause in error["message"]
