"""What is held back, and how the rest is varied."""

import collections
import random

import pytest

from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.tune.syllabus import hold_back, teaching_order

SLOTS = Task(schema={"type": "object"})


def examples(*pairs):
    return [Example(text, answer, line) for line, (text, answer) in enumerate(pairs, 1)]


def taught(task, *pairs):
    return list(teaching_order(examples(*pairs), task, 40, random.Random(0)))


@pytest.mark.parametrize("seed", range(5))
def test_each_label_is_held_back_in_proportion_but_none_wholly(seed):
    given = examples(
        *((f"text {number}", ["a", "b", "b", None][number % 4]) for number in range(200)), ("odd", "rare")
    )
    kept, held = hold_back(given, Task(), random.Random(seed))
    assert sorted(kept + held) == sorted(given)
    assert collections.Counter(each.answer for each in held) == {"a": 5, "b": 10, None: 5}


def test_a_held_back_text_is_not_taught_in_another_spelling():
    given = examples(*((text, "a") for number in range(20) for text in (f"go {number}", f"Go  {number}")))
    kept, held = hold_back(given, Task(), random.Random(0))
    assert (len(kept), len(held)) == (32, 4)
    assert not {each.text.split()[1] for each in kept} & {each.text.split()[1] for each in held}


def test_quoted_values_are_swapped_in_text_and_answer_alike():
    lessons = taught(
        SLOTS,
        ("from Oslo to Rome", {"to": "Rome", "from": "Oslo"}),
        ("to Lima, leaving New York", {"from": "New York", "to": "Lima"}),
    )
    assert len({text for text, _ in lessons}) == 8
    for text, answer in lessons:
        layout = "from {} to {}" if list(answer) == ["from", "to"] else "to {}, leaving {}"
        assert text == layout.format(*answer.values())
        assert answer["to"] in ("Rome", "Lima")


def test_values_are_swapped_in_chinese():
    assert ("去上海吧", {"to": "上海"}) in taught(
        SLOTS, ("去北京吧", {"to": "北京"}), ("到上海", {"to": "上海"})
    )


@pytest.mark.parametrize(
    "pair",
    [
        ("an apple", {"item": "apple", "kind": "fruit"}),
        ("pineapple", {"item": "apple"}),
        ("apple or apple", {"item": "apple"}),
        ("apple", {"item": "apple", "again": "apple"}),
        ("apple, True", {"item": "apple", "ripe": True}),
        ("at 2.5 or 7:30", {"count": 5}),
        ("-5", {"count": 5}),
        ("nothing", {"item": ""}),
        ("apple", ["apple"]),
    ],
)
def test_an_answer_that_is_more_than_quotation_is_left_alone(pair):
    others = [("pear", {"item": "pear"}), ("3", {"count": 3})]
    lessons = taught(SLOTS, pair, *others)
    assert lessons.count(pair) == 40


def test_arguments_are_swapped_only_within_one_tool():
    def call(name, number):
        return {"name": name, "arguments": {"n": number}}

    lessons = taught(
        Task(tools=[]),
        ("zoom 2x", call("zoom", 2)),
        ("10 times", call("zoom", 10)),
        ("wait 60", call("wait", 60)),
        ("thanks", None),
    )
    assert ("zoom 10x", call("zoom", 10)) in lessons
    assert {text for text, _ in lessons} == {
        "zoom 2x",
        "zoom 10x",
        "2 times",
        "10 times",
        "wait 60",
        "thanks",
    }
