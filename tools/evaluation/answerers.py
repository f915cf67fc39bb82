"""The ways to get an answer from the daemon, each as an app would ask for it."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llmuxd.protocol.client import Client, Session
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.report import Answer
from llmuxd.tools.evaluation.task import NONE_TEXT, Task, compact

_MAX_CHOOSE_OPTIONS = 64
# Free text has a confidence only under a grammar.
_ANY_TEXT = "root ::= .*"


class Answerer(NamedTuple):
    method: str
    answer: Callable[[str], Answer]


class Prompt(NamedTuple):
    system: str | None
    examples: Sequence[Example]
    labels: Sequence[str]  # empty unless the model is to choose among them
    shows_schema: bool


def by_collection(client: Client, name: str, options: dict[str, Any]) -> Answerer:
    collection = client.collection(name)

    def classify(text: str) -> Answer:
        found = collection.classify(text, **options)
        is_too_low = found.label is None and found.ranking and found.confidence < found.threshold
        refused = found.ranking[0]["label"] if is_too_low else None
        return Answer(found.label, found.confidence, refused, found.threshold)

    return Answerer(f"the collection {name}", classify)


@contextlib.contextmanager
def by_model(
    client: Client,
    task: Task,
    prompt: Prompt,
    model: str | None,
    adapter: str | None,
    options: dict[str, Any],
) -> Iterator[Answerer]:
    system = prompt.system
    if system is None and prompt.labels and adapter is None:
        system = f"Answer with the label that fits the user's message: {', '.join(prompt.labels)}."
    with client.open(
        system,
        model=model,
        adapter=adapter,
        tools=task.tools,
        json_schema=task.schema if prompt.shows_schema else None,
        examples=[message for each in prompt.examples for message in _messages(each, task)] or None,
    ) as session:
        method = f"the model {session.info()['model']}"
        method += f", with the adapter {adapter}" * (adapter is not None)
        method += f", shown {len(prompt.examples)} examples" * bool(prompt.examples)
        method += f", choosing among {len(prompt.labels)} labels" * bool(prompt.labels)
        if 2 <= len(prompt.labels) <= _MAX_CHOOSE_OPTIONS:
            yield Answerer(method, lambda text: _choose(session, text, prompt.labels, options))
        else:
            constrained = options | _constraint(task, prompt.labels)
            yield Answerer(method, lambda text: _chat(session, text, task, constrained))


def has_own_tools(client: Client, model: str | None, adapter: str) -> bool:
    """The daemon refuses to require a call where there are no tools."""
    try:
        question = [{"role": "user", "text": NONE_TEXT}]
        client.generate(question, model=model, adapter=adapter, tool_choice="required", max_tokens=1)
    except LlmuxdError as error:
        if error.details.get("parameter") != "tool_choice":
            raise
        return False
    return True


def _messages(example: Example, task: Task) -> list[dict[str, Any]]:
    reply: dict[str, Any]
    if example.answer is None:
        reply = {"text": task.none_text}
    elif task.wants_calls:
        reply = {"text": "", "tool_calls": [example.answer]}
    else:
        reply = {"text": example.answer if task.wants_text else compact(example.answer)}
    return [{"role": "user", "text": example.text}, {"role": "assistant", **reply}]


def _constraint(task: Task, labels: Sequence[str]) -> dict[str, Any]:
    if task.wants_text:
        return {"grammar": f"root ::= {' | '.join(map(compact, labels))}" if labels else _ANY_TEXT}
    return {"json_schema": task.schema}


def _choose(session: Session, text: str, labels: Sequence[str], options: dict[str, Any]) -> Answer:
    choice = session.choose(
        text, labels, priority=options.get("priority"), timeout_ms=options.get("timeout_ms")
    )
    if choice.choice is None:
        return Answer(None, error="the turn was aborted")
    return Answer(_label(choice.choice), max(choice.probabilities))


def _chat(session: Session, text: str, task: Task, options: dict[str, Any]) -> Answer:
    reply = session.chat(text, temperature=0, **options)
    session.reset()
    if reply.finish == "aborted":
        return Answer(None, error="the turn was aborted")
    if task.wants_calls:
        calls = reply.tool_calls
        return Answer(calls[0] if len(calls) == 1 else calls or None, reply.confidence)
    if reply.finish == "length":
        return Answer(None, error=f"cut off after {reply.usage['completion_tokens']} tokens: {reply.text}")
    return Answer(_label(reply.text.strip()) if task.wants_text else json.loads(reply.text), reply.confidence)


def _label(text: str) -> str | None:
    return None if text == NONE_TEXT else text
