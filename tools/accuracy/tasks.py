"""Requests with the JSON that each should become. The built-in ones are model-written and model-labelled."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.decoding.structured.schema import schema_instruction
from llmuxd.tools.accuracy.commands import COMMANDS, SCHEMA

Case = tuple[str, dict[str, Any]]


class Task(NamedTuple):
    name: str
    system: str
    schema: dict[str, Any]
    cases: Sequence[Case]
    examples: Sequence[Case] = ()  # shown as earlier turns


# As Pydantic writes `str | None`.
_OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
_ROOM_AND_DEVICE = {
    "properties": {"room": _OPTIONAL_TEXT, "device": _OPTIONAL_TEXT},
    "required": ["room", "device"],
    "type": "object",
}
_CAPITALS = """
France Paris, Japan Tokyo, Italy Rome, Spain Madrid, Germany Berlin, Egypt Cairo, Russia Moscow,
Canada Ottawa, Australia Canberra, Peru Lima, Kenya Nairobi, Norway Oslo, Sweden Stockholm, Finland Helsinki,
Poland Warsaw, Greece Athens, Portugal Lisbon, Ireland Dublin, Austria Vienna, Hungary Budapest, Cuba Havana,
Thailand Bangkok, Vietnam Hanoi, Iran Tehran, Iraq Baghdad, Turkey Ankara, Chile Santiago, Ghana Accra,
China Beijing, Denmark Copenhagen, Belgium Brussels, Nepal Kathmandu, Jordan Amman, Lebanon Beirut,
Morocco Rabat, Senegal Dakar, Uruguay Montevideo, Ecuador Quito, Latvia Riga, Estonia Tallinn
"""
_MOVES = ("Turn {} {} degrees.", "Pan {} by {} degrees", "Please rotate {1} degrees to the {0}.")
_ANGLES = (5, 15, 45, 90, 135, 180, 270, 360)
_MOST_DEGREES = 180
_MOVE = {
    "type": "object",
    "properties": {
        "direction": {"enum": ["left", "right"]},
        "degrees": {"type": "integer", "minimum": 0, "maximum": _MOST_DEGREES},
    },
    "required": ["direction", "degrees"],
}


def built_in_tasks() -> list[Task]:
    home = (
        "Convert the user's smart home command to JSON. The value is null unless the command gives a number."
    )
    places = [
        (text, {"room": room, "device": label["device"]})
        for text, label in COMMANDS.items()
        if (room := label["room"].replace("_", " ")) in text.lower() and label["device"] in text.lower()
    ]
    capitals = [
        (f"What is the capital of {country}? Answer in JSON with the key capital.", {"capital": capital})
        for country, capital in map(str.split, _CAPITALS.split(","))
    ]
    moves = [
        (wording.format(direction, angle), {"direction": direction, "degrees": min(angle, _MOST_DEGREES)})
        for angle in _ANGLES
        for direction in ("left", "right")
        for wording in _MOVES
    ]
    return [
        Task("enums", f"{home} The schema is {json.dumps(SCHEMA)}", SCHEMA, list(COMMANDS.items())),
        Task(
            "nullable", "Convert the command to JSON with the keys room and device.", _ROOM_AND_DEVICE, places
        ),
        Task("json_object", "You are a helpful assistant.", {"type": "object"}, capitals),
        Task("bounds", "Convert the command to JSON with the keys direction and degrees.", _MOVE, moves),
    ]


def task_from_files(files: Sequence[Path], num_examples: int) -> Task:
    """Cases and examples are JSON Lines of `text` and `answer`."""
    schema_file, cases_file, examples_file = files
    schema = json.loads(schema_file.read_text("utf-8-sig"))
    system = f"Extract what the request says, and leave out the other keys.\n\n{schema_instruction(schema)}"
    return Task(cases_file.stem, system, schema, _read(cases_file), _read(examples_file)[:num_examples])


def _read(path: Path) -> list[Case]:
    rows = map(json.loads, filter(str.strip, path.read_text("utf-8-sig").split("\n")))
    return [(row["text"], row["answer"]) for row in rows]
