"""Names the place at which an unfinished JSON text ends."""

import json
import re

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*":?|[][{},]')


def pointer_at_end(text: str) -> str:
    """The JSON pointer of the value that would follow compact `text`."""
    path: list[str | int] = []
    for token in _TOKEN.findall(text):
        if token in "{[":
            path.append("" if token == "{" else 0)
        elif token in "}]":
            path.pop()
        elif token.endswith(":"):
            path[-1] = json.loads(token[:-1])
        elif token == "," and isinstance(index := path[-1], int):
            path[-1] = index + 1
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)
