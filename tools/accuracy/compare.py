"""Runs the commands through a daemon of its own, in each way of decoding."""

import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.structured.containers import COMPACT, SPACED, Layout
from llmuxd.daemon.structured.schema import schema_instruction
from llmuxd.protocol.client import Client
from llmuxd.tools.accuracy.commands import CHOICES, COMMANDS, SCHEMA
from llmuxd.tools.bench.own_daemon import OwnDaemon

LAYOUTS = {"spaced": SPACED, "compact": COMPACT}
_TASK = "Convert the user's smart home command to JSON. The value is null unless the command gives a number."


class Run(NamedTuple):
    layout: str
    jump_forward: bool
    answers: dict[str, dict[str, Any]]

    def right(self) -> set[str]:
        return {command for command, answer in self.answers.items() if answer == COMMANDS[command]}

    def num_right_fields(self) -> int:
        return sum(
            len(answer.items() & COMMANDS[command].items()) for command, answer in self.answers.items()
        )


def compare(options: Mapping[str, object], commands: Sequence[str]) -> Iterator[Run]:
    """`options` are the daemon's configuration keys. Each layout's plain run comes before its other."""
    for jump_forward in (False, True):
        with (
            tempfile.TemporaryDirectory() as work,
            OwnDaemon(Path(work), {**options, "jump_forward": jump_forward}) as daemon,
        ):
            for name, layout in LAYOUTS.items():
                yield Run(
                    name, jump_forward, {text: _answer(daemon.client, layout, text) for text in commands}
                )


def grammar_for(layout: Layout) -> str:
    """SCHEMA as GBNF, since `json_schema` has only one layout."""
    comma, colon = layout.comma.decode(), layout.colon.decode()
    members = [f"{json.dumps(json.dumps(name) + colon)} {name}" for name in SCHEMA["properties"]]
    rules = [
        f"{name} ::= " + " | ".join(json.dumps(json.dumps(each)) for each in CHOICES[name])
        for name in CHOICES
    ]
    root = 'root ::= "{" ' + f" {json.dumps(comma)} ".join(members) + ' "}"'
    return "\n".join([root, *rules, 'value ::= "null" | "100" | [1-9]? [0-9]'])


def _answer(client: Client, layout: Layout, command: str) -> dict[str, Any]:
    with client.open(f"{_TASK}\n\n{schema_instruction(SCHEMA, layout)}") as session:
        answer: dict[str, Any] = json.loads(session.chat(command, grammar=grammar_for(layout)).text)
    return answer
