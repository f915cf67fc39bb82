import pytest

from llmuxd.tools.evaluation.evaluate import labels_of
from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.report import Answer, Outcome, Report
from llmuxd.tools.evaluation.task import Task


def report_of(task, *rows):
    """Each row is the expected answer, and then the fields of the one given."""
    outcomes = [Outcome(Example("", row[0], n), Answer(*row[1:]), n) for n, row in enumerate(rows, 1)]
    return Report(task, outcomes)


def call(name, **arguments):
    return {"name": name, "arguments": arguments}


def test_labels_and_none_of_these_are_counted_together_and_apart():
    report = report_of(Task(), ("a", "A"), ("a", "b"), ("a", "b"), ("b", None), (None, None), (None, "a"))
    assert (report.score, report.slot_f1) == (pytest.approx(2 / 6), None)
    assert (report.tally(none_of_these=False), report.tally(none_of_these=True)) == ((1, 4), (1, 2))
    assert report.confusions == [("a", "b", 2), ("b", None, 1), (None, "a", 1)]


def test_a_failed_call_is_not_taken_for_none_of_these():
    report = report_of(Task(), (None, None, None, None, None, "too_large: ..."))
    assert (report.accuracy, report.num_failed, report.confusions) == (0, 1, [])


def test_a_failed_case_is_a_wrong_slot_even_if_it_wanted_none():
    report = report_of(Task(schema={}), ({"a": 1}, {"a": 1}), (None, None, None, None, None, "timeout: ..."))
    assert report.score == pytest.approx(2 / 3)


def test_slots_are_counted_over_all_cases():
    report = report_of(
        Task(schema={}),
        ({"a": "x", "b": 1}, {"b": 1.0, "a": "X", "c": None}),
        ({"a": "x", "b": 1}, {"a": "x", "b": True}),
        ({"city": "Oslo", "at": {"hour": 9}}, {"state": "oslo"}),
        (None, {"a": "x"}),
        (None, {}),
    )
    assert (report.score, report.accuracy) == (pytest.approx(2 * 3 / (6 + 6)), pytest.approx(2 / 5))
    assert report.confusions == [("b", "b", 1), ("city", "state", 1), ("at.hour", None, 1), (None, "a", 1)]


def test_a_schema_of_labels_is_scored_by_accuracy():
    report = report_of(Task(schema={"enum": ["a", "b"]}), ("a", "a"), ("a", "b"))
    assert (report.score, report.slot_f1, report.confusions) == (0.5, None, [("a", "b", 1)])


def test_a_call_is_right_only_alone_and_with_its_arguments():
    report = report_of(
        Task(tools=[]),
        (call("zoom", to=2), call("zoom", to=2)),
        (call("zoom", to=2), call("zoom", to=3)),
        (call("snap"), [call("snap"), call("snap")]),
        (None, call("snap")),
    )
    assert (report.score, report.slot_f1) == (0.25, 0.5)
    assert report.confusions == [("zoom.to", "zoom.to", 1), ("snap", "snap + snap", 1), (None, "snap", 1)]


def test_a_threshold_catches_wrong_answers_and_loses_right_ones():
    report = report_of(
        Task(),
        ("a", "a", 0.9, None, 0.42),
        ("a", "b", 0.6, None, 0.42),
        ("a", None, 0.3, "a", 0.42),
        (None, None, 0.2, "b", 0.42),
    )
    effects = {effect.threshold: effect[1:] for effect in report.thresholds}
    # Wrong caught, right lost, wrong kept, right kept.
    assert [effects[each] for each in (0.1, 0.3, 0.42, 0.9, 0.95)] == [
        (0, 0, 2, 2),
        (1, 0, 1, 2),
        (1, 1, 1, 1),
        (2, 1, 0, 1),
        (2, 2, 0, 0),
    ]


def test_the_first_call_is_timed_apart():
    assert report_of(Task(), *[("a", "a")] * 4).call_ms == {"first": 1, "median": 3, "mean": 3, "p95": 4}


@pytest.mark.parametrize(
    ("answers", "labels"),
    [
        (["z", None, "Z", "a"], ["a", "z", "none"]),
        (["a", "a"], []),
        (["a", "It is warm in the hall today"], []),
    ],
)
def test_short_answers_that_leave_a_choice_are_labels(answers, labels):
    assert labels_of([Example("", answer, 1) for answer in answers]) == labels
