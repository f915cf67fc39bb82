"""The model's chat template, run in Jinja's sandbox."""

import contextlib
import json
import time
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from llmuxd.daemon.common.errors import StartupError
from llmuxd.protocol.errors import Code, LlmuxdError

Entry = dict[str, Any]

_OVERRIDE_HINT = "for the default model, give a Jinja template with --chat-template FILE"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training and changes nothing in the output."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    # Jinja's own filter escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _entry(role: str, content: str) -> Entry:
    return {"role": role, "content": content}


class ChatTemplate:
    def __init__(self, source: str | None, bos_text: str, eos_text: str) -> None:
        if not source:
            raise StartupError(f"the model has no chat template; {_OVERRIDE_HINT}")
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        # The date stays that of start-up: a prompt that changed with the clock could reuse no KV.
        started = time.localtime()
        environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda layout: time.strftime(layout, started),
            bos_token=bos_text,
            eos_token=eos_text,
        )
        try:
            self._template = environment.from_string(source)
            self._no_tools = self._find_no_tools()
            shown = self._render_probe(self._no_tools)
        except Exception as error:
            raise StartupError(f"the chat template does not work ({error}); {_OVERRIDE_HINT}") from None
        if "probe" not in shown:
            raise StartupError(f"the chat template does not show the user's text; {_OVERRIDE_HINT}")
        user = _entry("user", "hello")
        self._takes_system = self._shows("probe", [_entry("system", "probe"), user])
        systems = [_entry("system", f"probe {number}") for number in range(3)]
        with_many = [*systems[:2], user, _entry("assistant", "hi"), systems[2], user]
        self._takes_more_systems = all(self._shows(entry["content"], with_many) for entry in systems)
        self._takes_repeats = self._shows("probe", [user, _entry("user", "probe")])
        tool = {"type": "function", "function": {"name": "probe", "description": "", "parameters": {}}}
        self.takes_tools = self._shows("probe", [user], [tool]) and "<tool_call>" in source
        call = _entry("assistant", "") | {
            "tool_calls": [{"type": "function", "function": {"name": "probe", "arguments": {}}}]
        }
        self.shows_calls = self._shows("probe", [user, call])
        self.shows_results = self._shows("found", [user, call, _entry("tool", "found")])

    def _render_probe(self, extra: dict[str, None]) -> str:
        return self._template.render(messages=[_entry("user", "probe")], add_generation_prompt=True, **extra)

    def _find_no_tools(self) -> dict[str, None]:
        """Templates test `tools is none` or `tools is defined`. The wrong way fails, or says more."""
        lengths = []
        for extra in ({}, {"tools": None}):
            with contextlib.suppress(Exception):
                lengths.append((len(self._render_probe(extra)), len(extra), extra))
        return min(lengths)[2] if lengths else {}

    def _shows(self, text: str, entries: list[Entry], tools: list[Entry] | None = None) -> bool:
        try:
            return text in self._run(entries, tools, prompt_reply=True)
        except LlmuxdError:
            return False

    def render(self, entries: list[Entry], tools: list[Entry] | None, prompt_reply: bool) -> str:
        """The conversation as the model expects it, ending where its reply begins if `prompt_reply`."""
        return self._run(self._fold(entries), tools, prompt_reply)

    def _fold(self, entries: list[Entry]) -> list[Entry]:
        """Joins what the template cannot show apart: system messages, or two messages from one speaker."""
        folded: list[Entry] = []
        for entry in entries:
            role = entry["role"]
            previous = folded[-1]["role"] if folded else None
            if role == "system" and not (self._takes_system and self._takes_more_systems):
                role = "system" if self._takes_system and previous in (None, "system") else "user"
                must_join = role == "system" or not self._takes_repeats
            else:
                must_join = role != "tool" and not (self._takes_system and self._takes_repeats)
            if must_join and role == previous:
                folded[-1]["content"] += "\n\n" + entry["content"]
            else:
                folded.append(entry | {"role": role})
        return folded

    def _run(self, entries: list[Entry], tools: list[Entry] | None, prompt_reply: bool) -> str:
        extra = {"tools": tools} if tools else self._no_tools
        try:
            return self._template.render(messages=entries, add_generation_prompt=prompt_reply, **extra)
        except Exception as error:
            reason = str(error).encode(errors="ignore").decode()[:200]
            raise LlmuxdError(
                Code.INVALID_REQUEST, f"the chat template refuses this conversation: {reason}"
            ) from None
