"""Turns conversations into tokens through the chat template. Runs on the text workers."""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from llmuxd.daemon.common.tokens import Tokens, common_prefix, make_tokens
from llmuxd.daemon.decoding.structured.schema import schema_instruction
from llmuxd.daemon.decoding.structured.tool_calls import call_text
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.daemon.runtime.engine.vocabulary import BREAK, Vocabulary
from llmuxd.daemon.storage.history import History, Message, Preamble
from llmuxd.protocol.errors import Code, LlmuxdError

# More lone surrogates, which no client can send. They mark places in the template's output.
_NEXT_TEXT = "\udc81"
_REPLY = re.compile("\udc82([0-9]+)\udc83([^\udc82\udc84]*)\udc84")
_STRAY_MARKS = re.compile("\udc82[0-9]*\udc83?|[\udc81\udc83\udc84]")
# Beyond this many messages, only the last few are rendered again.
_SHORT_HISTORY = 8
_PROBE_MESSAGES = [
    Message("assistant" if index % 2 else "user", f"text {index} " + "and more " * 60 * (index == 1) + "ends")
    for index in range(65)
]

Render = Callable[[Preamble, Sequence[Message]], Tokens]


def _has_user(messages: Sequence[Message]) -> bool:
    return any(message.role == "user" for message in messages)


def _last_turn(messages: Sequence[Message], next_role: str | None) -> int:
    if next_role == "user":
        return len(messages)
    return next((index for index in reversed(range(len(messages))) if messages[index].role == "user"), 0)


def _intact_replies(text: str, messages: Sequence[Message]) -> list[re.Match[str]]:
    """The marked replies that the template has shown as they are."""
    marked = _REPLY.finditer(text)
    return [reply for reply in marked if reply[2].replace(BREAK, "") == messages[int(reply[1])].text]


class Prompter:
    def __init__(self, template: ChatTemplate, vocabulary: Vocabulary, model: bytes = b"") -> None:
        self.fingerprint = model  # of all that decides a history's tokens, and what the engine makes of them
        self._known_tools: Collection[str] = ()
        self._is_for_commands = False
        self._template = template
        self._vocabulary = vocabulary
        self._template_writes_calls = template.takes_tools or template.shows_calls
        self._template_writes_results = template.takes_tools or template.shows_results
        # Each shortcut is on while it is tried on this template.
        self._can_mark = self._can_splice = True
        self._can_mark = self._passes(self._marks_change_nothing)
        self._can_splice = self._passes(self._splices_like_a_full_render)

    def adapted(self, digest: bytes, known_tools: Collection[str], is_for_commands: bool) -> Prompter:
        """For an adapter, which is not told what it was tuned to know.

        One that `is_for_commands` learnt each alone, with no schema, and would copy from earlier turns.
        """
        adapted = copy.copy(self)
        adapted.fingerprint += digest
        adapted._known_tools, adapted._is_for_commands = known_tools, is_for_commands
        adapted._can_splice &= not is_for_commands
        # It was tuned on `call_text`, whatever other format the template has.
        if known_tools and not self._template.takes_tools:
            adapted._template_writes_calls = False
        return adapted

    def shown_tools(self, preamble: Preamble) -> list[dict[str, Any]]:
        return [tool for tool in preamble.tools or () if tool["function"]["name"] not in self._known_tools]

    def start(self, preamble: Preamble, messages: Sequence[Message] = (), first: int = 0) -> History:
        """A history with its tokens worked out from scratch."""
        blank = self._prefix(preamble, ())
        prefix = self._prefix(preamble, messages) if messages else blank
        bare = self._prefix(replace(preamble, tools=None), ()) if self.shown_tools(preamble) else blank
        return History(
            preamble,
            tuple(messages),
            first,
            prefix,
            common_prefix(blank, prefix) if preamble else 0,
            self.fingerprint,
            max(0, len(blank) - len(bare)),
        )

    def extend(self, history: History, added: Sequence[Message]) -> History:
        prefix = self._splice(history, added, self._prefix)
        return replace(history, messages=(*history.messages, *added), prefix=prefix, model=self.fingerprint)

    def leading(self, text: str, num_tokens: int) -> str:
        """As much of a client's text as takes so many tokens."""
        vocabulary = self._vocabulary
        tokens = vocabulary.encode(vocabulary.escape(text), continues=True)
        return text.encode()[: len(vocabulary.spell(tokens[:num_tokens]))].decode(errors="ignore")

    def prompt(self, history: History, added: Sequence[Message]) -> Tokens:
        """The tokens after which the model writes its reply to `added`."""
        try:
            return self._splice(history, added, self.whole_prompt)
        except LlmuxdError:
            if _has_user((*history.messages, *added)):
                raise
        # Some templates refuse a conversation that lacks a user's message, as one does until its first turn.
        return self._splice(history, (*added, Message("user", "")), self.whole_prompt)

    def whole_prompt(self, preamble: Preamble, messages: Sequence[Message]) -> Tokens:
        if tokens := self._tokenize(self._render(preamble, messages, prompt_reply=True), messages):
            return tokens
        raise LlmuxdError(Code.INVALID_REQUEST, "the text is empty, so the model has nothing to reply to")

    def _prefix(self, preamble: Preamble, messages: Sequence[Message]) -> Tokens:
        if _has_user(messages) and messages[-1].role != "assistant":
            return self._tokenize(self._render(preamble, messages, prompt_reply=False), messages)
        role = "tool" if _has_user(messages) and messages[-1].tool_calls else "user"
        text = self._render(preamble, messages, prompt_reply=False, next_role=role)
        # A trailing space would join the next word's token.
        return self._tokenize(text.partition(_NEXT_TEXT)[0].rstrip(" "), messages)

    def _splice(self, history: History, added: Sequence[Message], render: Render) -> Tokens:
        """Renders the last turns with and without `added`, and applies the difference to the known tokens."""
        messages = history.messages
        if self._can_splice and len(messages) > _SHORT_HISTORY:
            start = next(
                (index for index in range(len(messages) - 3, 0, -1) if messages[index].role == "user"), 0
            )
            before = self._prefix(history.preamble, messages[start:])
            after = render(history.preamble, (*messages[start:], *added))
            same = common_prefix(before, after)
            kept = len(history.prefix) - (len(before) - same)
            if kept > 0 and history.prefix[kept:] == before[same:]:
                return history.prefix[:kept] + after[same:]
        return render(history.preamble, (*messages, *added))

    def _passes(self, probe: Callable[[Preamble, list[Message]], bool]) -> bool:
        try:
            return probe(Preamble("rules"), _PROBE_MESSAGES)
        except LlmuxdError:
            return False

    def _marks_change_nothing(self, preamble: Preamble, messages: list[Message]) -> bool:
        """Not so for a template that cuts earlier replies to a length, or escapes them."""
        plain = messages[:5]
        marked = [replace(m, tokens=make_tokens()) if m.role == "assistant" else m for m in plain]
        shown = self._render(preamble, marked, prompt_reply=True)
        return _STRAY_MARKS.sub("", shown) == self._render(preamble, plain, prompt_reply=True)

    def _splices_like_a_full_render(self, preamble: Preamble, messages: list[Message]) -> bool:
        """Not so for a template that numbers its turns, or shows only the latest."""
        history = self.extend(self.start(preamble, messages[:-3]), messages[-3:-1])
        return self.prompt(history, messages[-1:]) == self.whole_prompt(preamble, messages)

    def _render(
        self,
        preamble: Preamble,
        messages: Sequence[Message],
        prompt_reply: bool,
        next_role: str | None = None,
    ) -> str:
        first = _last_turn(messages, next_role) if self._is_for_commands else 0
        entries = [self._entry(index, message) for index, message in enumerate(messages[first:], first)]
        entries[:0] = map(self._plain_entry, preamble.examples)
        schema = None if self._is_for_commands else preamble.schema
        instruction = None if schema is None else schema_instruction(schema)
        if system := "\n\n".join(filter(None, (preamble.system, instruction))):
            entries.insert(0, {"role": "system", "content": self._escape(system)})
        if next_role:
            entries.append({"role": self._role(next_role), "content": _NEXT_TEXT})
        text = self._template.render(entries, self._escape(self.shown_tools(preamble)), prompt_reply)
        # A marked reply's calls are only in its tokens, so a template that rewrites it has to be given them.
        lost = {
            index
            for index, m in enumerate(messages)
            if index >= first and m.tool_calls and m.tokens is not None
        }
        if lost and self._can_mark and (lost := lost - {int(r[1]) for r in _intact_replies(text, messages)}):
            unmarked = [replace(m, tokens=None) if index in lost else m for index, m in enumerate(messages)]
            return self._render(preamble, unmarked, prompt_reply, next_role)
        return text

    def _entry(self, index: int, message: Message) -> dict[str, Any]:
        if message.tokens is not None and self._can_mark:
            return {"role": message.role, "content": f"\udc82{index}\udc83{self._escape(message.text)}\udc84"}
        return self._plain_entry(message)

    def _plain_entry(self, message: Message) -> dict[str, Any]:
        content, calls = self._escape(message.text), self._escape(message.tool_calls or [])
        entry = {"role": self._role(message.role), "content": content}
        if calls and self._template_writes_calls:
            entry["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        elif calls:
            entry["content"] = "\n".join(filter(None, (content, *(call_text(**call) for call in calls))))
        return entry

    def _role(self, role: str) -> str:
        return "user" if role == "tool" and not self._template_writes_results else role

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._vocabulary.escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return [self._escape(item) for item in value] if isinstance(value, list) else value

    def _tokenize(self, text: str, messages: Sequence[Message]) -> Tokens:
        """Puts back each reply's own tokens, unless the template has rewritten the reply."""
        tokens = make_tokens()
        position = 0
        for reply in _intact_replies(text, messages):
            tokens += self._encode(text[position : reply.start()], continues=position > 0)
            tokens.extend(messages[int(reply[1])].tokens or ())
            position = reply.end()
        return self._vocabulary.with_bos(tokens + self._encode(text[position:], continues=position > 0))

    def _encode(self, text: str, continues: bool) -> Tokens:
        return self._vocabulary.encode(_STRAY_MARKS.sub("", text), continues=continues)
