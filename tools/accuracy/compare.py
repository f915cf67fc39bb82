"""Puts a task to a server, with or without its schema, and scores the answers."""

import json
from typing import Any

from llmuxd.tools.accuracy.tasks import Task
from llmuxd.tools.bench.contender import Contender, Conversation

Answer = dict[str, Any] | None

_MAX_TOKENS = 128


def answers_from(server: Contender, task: Task, constrained: bool) -> list[Answer]:
    def converse() -> Conversation:
        conversation = server.converse(task.system)
        for example, answer in task.examples:
            conversation.assume(example, json.dumps(answer, ensure_ascii=False))
        return conversation

    answers = []
    holder = converse()  # keeps the examples' KV for the others
    for text, _ in task.cases:
        conversation = converse()
        reply = conversation.say(text, _MAX_TOKENS, task.schema if constrained else None)
        answers.append(first_object(reply.text))
        conversation.close()
    holder.close()
    return answers


def first_object(text: str) -> Answer:
    """Whatever words or fences a model puts round it."""
    try:
        value: Answer = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except ValueError:
        return None
    return value


def slot_f1(task: Task, answers: list[Answer]) -> float:
    """Counts pairs of key and value over the whole task, ignoring letter case and nulls."""
    wanted = _slots([label for _, label in task.cases])
    given = _slots(answers)
    return 2 * len(wanted & given) / max(1, len(wanted) + len(given))


def _slots(answers: list[Answer]) -> set[tuple[int, str, str]]:
    return {
        (index, key.lower(), json.dumps(value, ensure_ascii=False).lower())
        for index, answer in enumerate(answers)
        for key, value in (answer or {}).items()
        if value is not None
    }
