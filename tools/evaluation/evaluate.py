"""Puts cases to the daemon, one at a time, and reports on its answers."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.evaluation.answerers import Answerer, Prompt, by_collection, by_model
from llmuxd.tools.evaluation.example_file import Example, with_one_spelling
from llmuxd.tools.evaluation.report import Answer, Outcome, Report
from llmuxd.tools.evaluation.task import NONE_TEXT, Task

_MAX_LABEL_CHARS = 64
_MAX_LABEL_WORDS = 5
# An app would meet these too, so the case is wrong. Any other error ends the run.
_FAULTS_OF_A_CASE = (Code.TOO_LARGE, Code.CONTEXT_OVERFLOW, Code.TIMEOUT)


def evaluate(
    client: Client,
    cases: Sequence[Example],
    task: Task,
    *,
    model: str | None = None,
    adapter: str | None = None,
    collection: str | None = None,
    system: str | None = None,
    examples: Sequence[Example] = (),
    labels: Sequence[str] | None = None,
    show_schema: bool = True,
    on_progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Report:
    """A prompted model is shown `examples`, and chooses among `labels`: by default, those of the cases.

    An adapter answers freely, and is not shown the schema. `options` go with each call.
    """
    if not cases:
        raise bad_input("there are no cases to evaluate")
    if labels is None:
        labels = labels_of([*cases, *examples]) if task.wants_text and adapter is None else ()
    with contextlib.ExitStack() as stack:
        if collection is not None:
            answerer = by_collection(client, collection, options)
        else:
            prompt = Prompt(system, examples, labels, show_schema and adapter is None)
            answerer = stack.enter_context(by_model(client, task, prompt, model, adapter, options))
        outcomes = []
        for case in cases:
            outcomes.append(_outcome(answerer, case))
            if on_progress:
                on_progress(len(outcomes), len(cases))
    return Report(task, outcomes, answerer.method)


def labels_of(examples: Sequence[Example]) -> list[str]:
    """The labels, "none of these" last. There are none if the answers are free text, or leave no choice."""
    answers = {each.answer or NONE_TEXT for each in with_one_spelling(list(examples))}
    if len(answers) < 2 or any(
        len(answer) > _MAX_LABEL_CHARS or len(answer.split()) > _MAX_LABEL_WORDS for answer in answers
    ):
        return []
    return sorted(answers, key=lambda label: (label == NONE_TEXT, label))


def _outcome(answerer: Answerer, case: Example) -> Outcome:
    started = time.perf_counter()
    try:
        answer = answerer.answer(case.text)
    except LlmuxdError as error:
        if error.code not in _FAULTS_OF_A_CASE:
            raise
        answer = Answer(None, error=str(error))
    return Outcome(case, answer, 1000 * (time.perf_counter() - started))
