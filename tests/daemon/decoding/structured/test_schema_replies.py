"""Replies from the real daemon under the keywords that the matcher follows with registers."""

import json

import pytest

from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench import real_schemas

WORD = {"type": "string", "maxLength": 1}
FEW = {"type": "array", "uniqueItems": True, "minItems": 3, "maxItems": 4}
SCHEMAS = {
    "distinct strings": FEW | {"items": {"pattern": "^[ab]{1,2}$"}},
    "distinct integers": FEW | {"items": {"type": "integer", "minimum": 0}},
    "cents": {"type": "number", "multipleOf": 0.01, "minimum": 100},
    "host": {"format": "hostname", "maxLength": 12, "javaName": "host"},
    "either": {"properties": {"a": WORD, "b": WORD}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_model_that_picks_at_random_writes_valid_replies(start_daemon, tiny_model, name):
    options = {"json_schema": SCHEMAS[name], "temperature": 2, "max_tokens": 600}
    with start_daemon(tiny_model()).client() as client:
        for seed in range(8):
            reply = client.generate([{"role": "user", "text": "Hello"}], seed=seed, **options)
            assert (reply.finish, real_schemas.complaint(SCHEMAS[name], reply.text)) == ("stop", None)


def test_a_client_is_told_the_path(start_daemon, tiny_model):
    with start_daemon(tiny_model()).client() as client, pytest.raises(LlmuxdError) as refusal:
        client.open(json_schema={"items": {"pattern": r"(a)\1"}})
    assert refusal.value.details == {"keyword": "pattern", "path": "/items/pattern"}


def test_the_benchmark_counts_refusals_and_judges_replies(tmp_path, capsys):
    entries = [{"name": "good", "schema": WORD}, {"name": "remote", "schema": {"$ref": "other.json"}}]
    (tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, entries)))
    with pytest.raises(SystemExit) as end:
        real_schemas.main([str(tmp_path / "schemas.jsonl"), "--walks", "3"])
    printed = capsys.readouterr().out
    assert not end.value.code
    assert "1 of 2 refused (50.0%)\n  remote: " in printed
    assert "0 of 3 replies invalid" in printed
    assert len(real_schemas.judge({"good": WORD}, lambda schema: iter(['"ab"', "{", '"a"'])).invalid) == 2
