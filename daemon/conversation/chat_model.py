"""A model as one request uses it: its template, window and decoders, and text work on its tokenizer."""

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import Origin
from llmuxd.daemon.common.timings import Timing
from llmuxd.daemon.conversation.adapted import tuned_tools
from llmuxd.daemon.conversation.choice import Chooser
from llmuxd.daemon.conversation.generation import Generator
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.conversation.window import Window
from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.runtime.adapters import Adapter
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.models import Models, Need
from llmuxd.daemon.storage.history import Preamble
from llmuxd.daemon.storage.transcripts import Settings
from llmuxd.protocol.errors import LlmuxdError

_NO_TOOL_FORMAT = (
    "the model's chat template has no <tool_call> format; use a model such as Granite or Qwen, "
    "an adapter that was tuned on these tools, or give the default model a template with --chat-template"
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
    adapter: Adapter | None = None

    def adapted(self, adapter: Adapter | None) -> ChatModel:
        if adapter is None:
            return self
        adapter.require_base(self.runtime.blueprint)
        tools = {tool["function"]["name"] for tool in tuned_tools(adapter)}
        # One that records its prompt was tuned with that prompt alone.
        prompter = self.prompter.adapted(adapter.digest, tools, is_for_commands=adapter.system is not None)
        return replace(self, prompter=prompter, adapter=adapter)

    @property
    def context(self) -> int:
        """The largest window."""
        return self.runtime.blueprint.window_beside(self.adapter.size if self.adapter else 0)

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
        context = self.context
        tokens = min(settings.window or context, context)
        return Window(
            self.prompter, tokens, self._source.history_bytes, may_drop=settings.on_overflow != "error"
        )

    def lacks_tools(self, preamble: Preamble) -> bool:
        return bool(self.prompter.shown_tools(preamble)) and not self.runtime.blueprint.template.takes_tools

    def require_tools(self, preamble: Preamble) -> None:
        if self.lacks_tools(preamble):
            raise invalid("tools", f"cannot be used: {_NO_TOOL_FORMAT}")

    def require_stored_tools(self, session_id: int, preamble: Preamble) -> None:
        """It may have been stored under another model."""
        if self.lacks_tools(preamble):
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

    def ready_for(self, settings: Settings) -> ChatModel | None:
        """What a session's names last meant, if that is at hand and usable. It reads no file."""
        model = self.ready(self.models.named(settings.model))
        if not (model and settings.adapter):
            return model
        with contextlib.suppress(LlmuxdError):
            if adapter := self.models.adapters.named(settings.adapter):
                return model.adapted(adapter)
        return None

    async def get_for(self, settings: Settings, origin: Origin, need: Need = Need.TOKENIZER) -> ChatModel:
        # The adapter comes first, so that a wrong name loads no model.
        adapter = await self.models.adapters.get(settings.adapter, origin) if settings.adapter else None
        return (await self.get(settings.model, origin, need)).adapted(adapter)

    async def get(self, name: str | None, origin: Origin, need: Need = Need.TOKENIZER) -> ChatModel:
        await self.models.require_kind(name, "chat", origin)
        runtime = await self.models.get(name, need, origin.rank)
        if runtime not in self._parts:
            self._parts.setdefault(
                runtime, await self.models.run_text(runtime, need, origin, None, self._build, runtime)
            )
        return ChatModel(runtime, *self._parts[runtime], self)
