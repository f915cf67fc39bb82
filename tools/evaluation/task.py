"""What kind of answer is wanted: text, JSON under a schema, or a call of a tool."""

import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.decoding.structured.compilation import MAX_NESTING
from llmuxd.daemon.decoding.structured.matcher import Grammar
from llmuxd.daemon.decoding.structured.tool_calls import CLOSE_TAG, OPEN_TAG, normalise_tools
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB, Limits
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.evaluation.text_file import read_json, read_schema

# How a model says "none of these" where it answers in words.
NONE_TEXT = "none"

_CONTEXT_CHARS = 80
_STRING = r'"(?:[^"\\]|\\.)*"'
_JSON_TOKEN = re.compile(rf"(?P<key>{_STRING}):|{_STRING}|[\w.+-]+|.")
# The daemon applies its own limits, which its operator may have raised.
_GRAMMARS = GrammarCache(8 * MIB, Limits(schema_bytes=MIB, schema_depth=MAX_NESTING))


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@dataclasses.dataclass(frozen=True)
class Task:
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    # The answers are calls of an adapter's tools, which only the daemon knows.
    uses_adapter_tools: bool = False
    # The answers are a collection's labels, so a call stands for its tool's name.
    labels_calls: bool = False

    @classmethod
    def from_files(cls, schema_path: Path | str | None = None, tools_path: Path | str | None = None) -> Task:
        if schema_path is not None and tools_path is not None:
            raise bad_input("give a schema or tools, not both")
        if schema_path is not None:
            task = cls(schema=read_schema(Path(schema_path)))
        elif tools_path is not None:
            task = cls(tools=_read_tools(Path(tools_path)))
        else:
            return cls()
        try:
            _ = task._grammar
        except LlmuxdError as error:
            error.message = f"{schema_path or tools_path}: {error.message}"
            raise
        return task

    @property
    def wants_calls(self) -> bool:
        return self.tools is not None or self.uses_adapter_tools

    @property
    def wants_text(self) -> bool:
        return self.schema is None and not self.wants_calls

    @property
    def none_text(self) -> str | None:
        """The reply that means "none of these", unless the schema allows no such reply."""
        if self.schema is None:
            return NONE_TEXT
        return next((text for text in ("{}", "null") if self._fault_in(text) is None), None)

    def checked(self, answer: Any) -> Any:
        """The answer in its usual form. Raises ValueError, with the cause, if no reply could equal it."""
        if answer is None:
            if self.none_text is None:
                raise ValueError('null means "none of these", but the schema allows neither {} nor null')
            return None
        if self.wants_calls:
            return self._checked_call(_with_integers(answer))
        if self.schema is not None:
            answer = _with_integers(answer)
            if fault := self._fault_in(compact(answer)):
                raise ValueError(f"the answer does not fit the schema: {fault}")
            return answer
        if self.labels_calls and isinstance(answer, dict) and "name" in answer:
            answer = self._checked_call(answer)["name"]
        if isinstance(answer, dict | list):
            raise ValueError(
                "the answer is not a label or text; tune and eval take it with --schema or --tools"
            )
        return (answer.strip() or None) if isinstance(answer, str) else compact(answer)

    def _checked_call(self, answer: Any) -> dict[str, Any]:
        call: dict[str, Any] = {"arguments": {}} | answer if isinstance(answer, dict) else {}
        name, arguments = call.get("name"), call.get("arguments")
        if len(call) != 2 or not isinstance(name, str) or not isinstance(arguments, dict):
            raise ValueError('the answer must be {"name": ..., "arguments": {...}}, or null for no call')
        call = {"name": name, "arguments": arguments}
        if self.tools is not None:
            names = [tool["function"]["name"] for tool in normalise_tools(self.tools)]
            if name not in names:
                raise ValueError(f"there is no tool {name!r}; the tools are {', '.join(names)}")
            if fault := self._fault_in(compact(call), OPEN_TAG, CLOSE_TAG):
                raise ValueError(f"the arguments do not fit the tool {name!r}: {fault}")
        return call

    @functools.cached_property
    def _grammar(self) -> Grammar:
        """The daemon's own, so that an answer passes only if a model would be allowed to write it."""
        if self.schema is not None:
            return _GRAMMARS.for_schema(self.schema)
        return _GRAMMARS.for_tools(self.tools or [], required=True, most_calls=1)

    def _fault_in(self, text: str, opening: str = "", closing: str = "") -> str | None:
        written = (opening + text + closing).encode()
        state, num_matched = self._grammar.start.walk(written)
        if num_matched == len(written) and state.can_end:
            return None
        position = len(written[:num_matched].decode(errors="ignore")) - len(opening)
        # A number that is too small is refused only at the mark that would end it.
        is_in_number = text[position - 1 : position].isdigit() and not any(
            map(state.advance, (b",", b"}", b"]"))
        )
        return _fault_at(text, position - is_in_number)


def _read_tools(path: Path) -> list[dict[str, Any]]:
    content = read_json(path)
    # A request and an MCP server have the list under this key.
    tools = content.get("tools") if isinstance(content, dict) else content
    if not isinstance(tools, list):
        raise bad_input(f"{path} must hold a JSON list of tools")
    return tools


def _fault_at(text: str, position: int) -> str:
    """Names the key, value or bracket of compact JSON in which its grammar stopped."""
    key = ""
    for token in _JSON_TOKEN.finditer(text):
        if token.end() > position:
            break
        key = token["key"] or key
    else:
        return f"{_clipped(text)} is not allowed"
    if token["key"]:
        return f"the key {_clipped(token['key'])} is not allowed"
    if token[0] in "}]":
        member = "key" if token[0] == "}" else "item"
        return f"a required {member} is missing from {_clipped(text[: token.end()])}"
    if token[0] == ",":
        return f"there is a key or item too many: {text[token.end() :][:_CONTEXT_CHARS]}"
    value = json.JSONDecoder().raw_decode(text, token.start())[0]
    return f"{_clipped(compact(value))} is not allowed" + f" for {_clipped(key)}" * bool(key)


def _clipped(text: str) -> str:
    return text if len(text) <= _CONTEXT_CHARS else "..." + text[-_CONTEXT_CHARS:]


def _with_integers(value: Any) -> Any:
    """JSON Schema holds 40.0 to be an integer, and data frames write it so."""
    if isinstance(value, dict):
        return {key: _with_integers(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_integers, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
