"""Examples as the tokens that the daemon will feed and expect, made by its own template and tokenizer."""

from typing import Any, NamedTuple

from llmuxd.daemon.common.tokens import Tokens, common_prefix, make_tokens
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.decoding.structured.tool_calls import CLOSE_TAG, OPEN_TAG, call_text
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.storage.history import Message, Preamble
from llmuxd.tools.evaluation.task import Task, compact


class Lesson(NamedTuple):
    prompt: Tokens
    answer: Tokens  # with the token that ends it

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.answer)


class LessonWriter:
    def __init__(self, model: Model, task: Task, system: str) -> None:
        self._task = task
        self._preamble = Preamble(system)
        self._vocabulary = vocabulary = Vocabulary(model)
        template = ChatTemplate(model.chat_template(), vocabulary.bos_text, vocabulary.eos_text)
        self._prompter = Prompter(template, vocabulary)
        self._ending = make_tokens([self._find_end_token()])

    def _find_end_token(self) -> int:
        """Any would stop a reply, but the template's own is the one that the model already knows."""
        exchange = [Message("user", "question"), Message("assistant", "answer")]
        prompt = self._prompter.whole_prompt(self._preamble, exchange[:1])
        answered = self._prompter.start(self._preamble, exchange).prefix
        ends = self._vocabulary.end_tokens
        return next(
            (token for token in answered[common_prefix(prompt, answered) :] if token in ends), min(ends)
        )

    def write(self, text: str, answer: Any) -> Lesson:
        prompt = self._prompter.whole_prompt(self._preamble, [Message("user", text)])
        return Lesson(prompt, self._vocabulary.encode(self._reply(answer), continues=True) + self._ending)

    def _reply(self, answer: Any) -> str:
        escape = self._vocabulary.escape
        if answer is None:
            return self._task.none_text or ""  # reading the file refused null where there is no such text
        if not self._task.wants_calls:
            return escape(answer if self._task.wants_text else compact(answer))
        # The tags may be special tokens. What is between them is only text.
        call = call_text(answer["name"], answer["arguments"]).removeprefix(OPEN_TAG).removesuffix(CLOSE_TAG)
        return OPEN_TAG + escape(call) + CLOSE_TAG
