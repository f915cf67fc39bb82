"""How turns ended, as a monitor sees it."""

import pytest

from llmuxd import LlmuxdError


def test_every_series_is_there_before_the_first_turn(start_daemon, tiny_model):
    def series():
        lines = client.metrics().splitlines()
        return dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))

    with start_daemon(tiny_model()).client() as client:
        before = series()
        client.generate(prompt="a", max_tokens=1)
        for failing in ({"prompt": "a", "timeout_ms": 0.01}, {"prompt": "a" * 9000}):
            with pytest.raises(LlmuxdError):
                client.generate(**failing)
        after = series()
    assert before.keys() == after.keys()
    for outcome in ("length", "timeout", "context_overflow"):
        name = f'llmuxd_turns_total{{outcome="{outcome}"}}'
        assert (before[name], after[name]) == ("0", "1")
