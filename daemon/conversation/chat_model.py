"""A model as one request uses it: its template, window and decoders, and text work on its tokenizer."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.timings import Timing
from llmuxd.daemon.conversation.choice import Chooser
from llmuxd.daemon.conversation.generation import Generator
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.conversation.window import Window
from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.storage.history import History, Preamble
from llmuxd.daemon.storage.transcripts import Settings

_NO_TOOL_FORMAT = (
    "the model's chat template has no <tool_call> format; use a model such as Granite or Qwen, "
    "or give the default model a template with --chat-template"
)


class _Parts(NamedTuple):
    prompter: Prompter
    generator: Generator
    chooser: Chooser


@dataclass(frozen=True)
class ChatModel:
    runtime: ModelRuntime
    prompter: Prompter
    generator: Generator
    chooser: Chooser
    _source: ChatModels

    async def run[T](
        self,
        origin: Origin,
        size: int | None,
        work: Callable[..., T],
        *arguments: Any,
        need: Need = Need.TOKENIZER,
    ) -> T:
        """Does text work on a worker, with the tokenizer in memory. See `TextWorkers.run`."""
        return await self._source.models.run_text(self.runtime, need, origin, size, work, *arguments)

    def window(self, settings: Settings) -> Window:
        # A stored session may come from a run with a larger context.
        context = self.runtime.blueprint.window
        tokens = min(settings.window or context, context)
        return Window(
            self.prompter, tokens, self._source.history_bytes, may_drop=settings.on_overflow != "error"
        )

    def lacks_tools(self, preamble: Preamble) -> bool:
        return bool(preamble.tools) and not self.runtime.blueprint.template.takes_tools

    def require_tools(self, preamble: Preamble) -> None:
        if self.lacks_tools(preamble):
            raise invalid("tools", f"cannot be used: {_NO_TOOL_FORMAT}")

    def require_stored_tools(self, session_id: int, history: History) -> None:
        """It may have been stored under another model."""
        if self.lacks_tools(history.preamble):
            problem = (
                f"of the stored session cannot be used: {_NO_TOOL_FORMAT}. To go on without tools, open it "
                "with on_mismatch set to keep_history or reset"
            )
            raise invalid("tools", problem, session=session_id)


class ChatModels:
    def __init__(
        self,
        models: Models,
        grammars: GrammarCache,
        token_gap: Timing,
        history_bytes: int,
        jump_forward: bool,
    ) -> None:
        self.models = models
        self._grammars = grammars
        self._token_gap = token_gap
        self.history_bytes = history_bytes
        self._jump_forward = jump_forward
        self._parts: weakref.WeakKeyDictionary[ModelRuntime, _Parts] = weakref.WeakKeyDictionary()
        if models.default.blueprint.kind == "chat":
            self._parts[models.default] = self._build(models.default)

    def _build(self, runtime: ModelRuntime) -> _Parts:
        blueprint, sampler = runtime.blueprint, runtime.sampler
        return _Parts(
            Prompter(blueprint.template, blueprint.vocabulary, blueprint.fingerprint),
            Generator(sampler, blueprint.vocabulary, self._grammars, self._token_gap, self._jump_forward),
            Chooser(sampler, blueprint.vocabulary),
        )

    def ready(self, runtime: ModelRuntime | None) -> ChatModel | None:
        parts = self._parts.get(runtime) if runtime else None
        return ChatModel(runtime, *parts, self) if runtime and parts else None

    async def get(self, name: str | None, origin: Origin, need: Need = Need.TOKENIZER) -> ChatModel:
        await self.models.require_kind(name, "chat", origin)
        runtime = await self.models.get(name, need, origin.rank)
        if runtime not in self._parts:
            self._parts.setdefault(
                runtime, await self.models.run_text(runtime, need, origin, None, self._build, runtime)
            )
        return ChatModel(runtime, *self._parts[runtime], self)
