"""Has the engine write one reply to a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from llmuxd.daemon.common.timings import Timing
from llmuxd.daemon.common.tokens import Tokens, make_tokens
from llmuxd.daemon.conversation.reply_text import ReplyText
from llmuxd.daemon.conversation.turn import JobListener, Turn
from llmuxd.daemon.decoding.grammar_writer import GrammarWriter, SpellingCache
from llmuxd.daemon.decoding.json_writer import JsonWriter
from llmuxd.daemon.decoding.pickers import FreeWriter, Spelling
from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.daemon.decoding.structured.json_cursor import Cursor, Mode
from llmuxd.daemon.decoding.structured.key_order import KeyOrder
from llmuxd.daemon.decoding.structured.matcher import Grammar
from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.daemon.decoding.structured.tool_calls import MAX_CALLS, OPEN_TAG, parse_calls
from llmuxd.daemon.runtime.adapters import Adapter
from llmuxd.daemon.runtime.engine.sampler import Sampler, Sampling
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.runtime.kv.owners import Owner
from llmuxd.daemon.runtime.model_runtime import ModelRuntime
from llmuxd.daemon.runtime.scheduler.job import Job
from llmuxd.daemon.storage.history import Message


@dataclass(frozen=True)
class ReplyOptions:
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    stops: Sequence[str] = ()
    gbnf: str | None = None  # never beside a schema or tools
    schema: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None  # beside a schema, the reply is calls or an answer
    must_call: bool = False
    most_calls: int = MAX_CALLS  # 0 keeps a model that is shown tools from writing a call

    @property
    def has_prose(self) -> bool:
        return self.schema is None and not self.must_call

    @cached_property
    def constraint_hash(self) -> int | None:
        constraint = (self.schema, self.gbnf, self.tools or None, self.must_call, self.most_calls)
        return None if constraint == (None, None, None, False, MAX_CALLS) else hash(repr(constraint))


class Prompt(NamedTuple):
    runtime: ModelRuntime
    adapter: Adapter | None
    tokens: Tokens
    window: int
    owner: Owner | None = None
    system_length: int = 0
    history_length: int = 0  # how many of the tokens the owner's history already holds


class Written(NamedTuple):
    finish: str
    tool_calls: list[dict[str, Any]]
    adjusted: list[str]
    confidence: float | None
    tokens: Tokens  # as the model wrote them, layout included
    is_verbatim: bool  # whether they are the whole reply, though laid out differently

    @property
    def fields(self) -> dict[str, Any]:
        """What it adds to its turn's reply."""
        return {"tool_calls": self.tool_calls, "adjusted": self.adjusted, "confidence": self.confidence}


class Generator:
    def __init__(
        self,
        sampler: Sampler,
        vocabulary: Vocabulary,
        grammars: GrammarCache,
        token_gap: Timing,
        jump_forward: bool,
    ) -> None:
        self._sampler = sampler
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._token_gap = token_gap
        self._spellings = SpellingCache() if jump_forward else None
        self._index = TokenIndex(vocabulary.read_piece, vocabulary.size)
        self._compiled: WeakValueDictionary[int | None, Grammar] = WeakValueDictionary()

    def work_size(self, options: ReplyOptions, text_bytes: int) -> int | None:
        """For the text workers. A few bytes of schema can be slow to compile, so that is never short work."""
        return (
            text_bytes
            if options.constraint_hash is None or options.constraint_hash in self._compiled
            else None
        )

    def grammar(self, options: ReplyOptions) -> Grammar | None:
        """Compiles, so it runs on a text worker."""
        if options.gbnf is not None:
            grammar = self._grammars.for_gbnf(options.gbnf)
        elif options.tools or not options.most_calls:
            grammar = self._grammars.for_tools(
                options.tools or [], options.must_call, options.most_calls, options.schema
            )
        elif options.schema is not None:
            grammar = self._grammars.for_schema(options.schema)
        else:
            return None
        self._index.prepare()
        self._compiled[options.constraint_hash] = grammar
        return grammar

    def writer(self, options: ReplyOptions, grammar: Grammar | None) -> FreeWriter:
        if grammar is None:
            return FreeWriter(self._sampler, self._vocabulary, options.sampling)
        common = (self._sampler, self._vocabulary, options.sampling, self._index)
        if options.gbnf is not None:
            return GrammarWriter(*common, grammar.start, self._spellings)
        cursor = Cursor(grammar.start, Mode.PROSE if options.has_prose else Mode.OPENING)
        return JsonWriter(
            *common,
            cursor,
            KeyOrder([options.schema, options.tools]),
            jump_forward=self._spellings is not None,
        )

    async def write(self, turn: Turn, prompt: Prompt, options: ReplyOptions, writer: FreeWriter) -> Written:
        length = len(prompt.tokens)
        room = min(writer.most_tokens(options.max_tokens), prompt.window - length)
        opening = writer.opening
        job = Job(
            prompt.runtime.cache_key(turn.caller.uid, prompt.adapter),
            turn.caller.pid,
            turn.delivery.rank,
            prompt.tokens + make_tokens(opening.tokens[:room]),
            max_length=length + room,
            picker=writer,
            owner=prompt.owner,
            keeps=True,
            system_length=prompt.system_length,
            likely=opening.likely,
            watched=turn.delivery.is_streamed or bool(options.stops),
            adapter=prompt.adapter,
        )
        text = ReplyText(options.stops, OPEN_TAG if options.tools else None, options.has_prose)
        listener = _ReplyListener(turn, job, text, writer, options.max_tokens, self._token_gap)
        turn.progress.prompt_tokens = listener.heard = length
        if opening.done or len(opening.tokens) >= min(room, options.max_tokens):
            # The grammar alone has said all that there is room for.
            listener.on_tokens([])
            finish = "stop" if opening.done and len(opening.tokens) <= room else "length"
        else:
            finish = await turn.compute(prompt.runtime, job, listener)
        finish = "stop" if text.stopped else "length" if listener.heard < len(job.tokens) else finish
        if finish == "stop" and not text.stopped:
            listener.say(writer.ending())
        turn.say(text.flush())
        calls = parse_calls(text.calls) if text.calls else []
        # A call that was cut short is left out, and so is what was adjusted in it.
        unfinished = f"/tool_calls/{len(calls)}/" if text.calls else ()
        adjusted = [pointer for pointer in listener.adjusted if not pointer.startswith(unfinished)]
        is_verbatim = isinstance(writer, JsonWriter) and finish == "stop" and not (text.stopped or adjusted)
        finish = "tool_calls" if calls and finish == "stop" else finish
        return Written(
            finish, calls, adjusted, writer.confidence, job.tokens[length : listener.heard], is_verbatim
        )

    def message(self, text: str, written: Written) -> Message:
        """The reply as the history keeps it. Tokenizes, so it runs on a text worker."""
        if written.is_verbatim:
            return Message("assistant", text, written.tool_calls or None, written.tokens)
        if written.tool_calls:
            return Message("assistant", text, written.tool_calls)
        return Message("assistant", text, tokens=self._vocabulary.respell(written.tokens, text))


class _ReplyListener(JobListener):
    def __init__(
        self, turn: Turn, job: Job, text: ReplyText, writer: FreeWriter, max_tokens: int, token_gap: Timing
    ) -> None:
        super().__init__(turn)
        self._job = job
        self._text = text
        self._writer = writer
        self._max_tokens = max_tokens
        self._token_gap = token_gap
        self.heard = 0
        self.adjusted: list[str] = []

    def say(self, spelling: Spelling) -> None:
        self.adjusted += spelling.adjusted
        self.turn.say(self._text.feed(spelling.text))
        if spelling.adjusted and not self._text.calls:
            # An aborted reply has its text so far, but no calls.
            self.turn.if_aborted(adjusted=self.adjusted)

    def on_tokens(self, tokens: list[int]) -> None:
        turn, job = self.turn, self._job
        moments, progress, now = turn.moments, turn.progress, turn.clock()
        if moments.latest_token is None:
            moments.first_token = now
            computed = max(0, job.computed_prompt - (len(job.tokens) - len(tokens) - self.heard))
            progress.cached_tokens = max(0, progress.prompt_tokens - computed)
            progress.restored_tokens = min(job.restored_prompt, progress.cached_tokens)
        else:
            self._token_gap.record((now - moments.latest_token) / max(1, len(tokens)))
        moments.latest_token = now
        # The first call also brings the text that the grammar forced before any token was drawn.
        for token in job.tokens[self.heard :]:
            spelling = self._writer.spell(token)
            if self._text.stopped or len(progress.tokens) + spelling.counts > self._max_tokens:
                break
            self.heard += 1
            if spelling.counts:
                progress.tokens.append(token)
            self.say(spelling)
        if self._text.stopped or len(progress.tokens) == self._max_tokens:
            job.end_here()
