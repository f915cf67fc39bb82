import pytest

from llmuxd.daemon.runtime.scheduler.driver import is_stalled


@pytest.mark.parametrize(
    ("seconds", "cpu_seconds", "expected"),
    [(19, 0, False), (21, 0, True), (21, 21, True), (30, 0.9, False), (100, 0.9, True)],
    ids=["in time", "blocked", "spinning", "starved by neighbours", "blocked near its end"],
)
def test_when_a_step_of_one_second_is_stalled(seconds, cpu_seconds, expected):
    assert is_stalled(1.0, seconds, cpu_seconds) == expected
