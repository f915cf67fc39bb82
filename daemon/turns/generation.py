"""Has the engine write one reply to a prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from llmuxd.daemon.engine.pickers import FreeWriter, GrammarWriter, Habits
from llmuxd.daemon.engine.sampler import Sampler, Sampling
from llmuxd.daemon.engine.vocabulary import Vocabulary
from llmuxd.daemon.kv.owners import Owner
from llmuxd.daemon.observe.timings import Timing
from llmuxd.daemon.scheduler.job import Job
from llmuxd.daemon.sessions.history import Message
from llmuxd.daemon.structured.cache import GrammarCache
from llmuxd.daemon.structured.matcher import Grammar
from llmuxd.daemon.structured.token_index import TokenIndex
from llmuxd.daemon.structured.tool_calls import OPEN_TAG, parse_calls
from llmuxd.daemon.tokens import Tokens, make_tokens
from llmuxd.daemon.turns.reply_text import ReplyText
from llmuxd.daemon.turns.turn import JobListener, Turn


@dataclass(frozen=True)
class ReplyOptions:
    max_tokens: int = 256
    sampling: Sampling = field(default_factory=Sampling)
    stops: Sequence[str] = ()
    # At most one of these three constrains a reply.
    schema: dict[str, Any] | None = None
    gbnf: str | None = None
    tools: list[dict[str, Any]] | None = None
    must_call: bool = False

    @cached_property
    def constraint_hash(self) -> int | None:
        constraint = (self.schema, self.gbnf, self.tools or None)
        return None if constraint == (None, None, None) else hash((repr(constraint), self.must_call))


class Prompt(NamedTuple):
    tokens: Tokens
    window: int
    owner: Owner | None = None
    system_length: int = 0
    history_length: int = 0  # how many of the tokens the owner's history already holds


class Written(NamedTuple):
    finish: str
    tool_calls: list[dict[str, Any]]
    tokens: Tokens

    @property
    def fields(self) -> dict[str, Any]:
        """What it adds to its turn's reply."""
        return {"tool_calls": self.tool_calls}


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
        self._habits = Habits() if jump_forward else None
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
        if options.schema is not None:
            grammar = self._grammars.for_schema(options.schema)
        elif options.gbnf is not None:
            grammar = self._grammars.for_gbnf(options.gbnf)
        elif options.tools:
            grammar = self._grammars.for_tools(options.tools, options.must_call)
        else:
            return None
        self._index.prepare()
        self._compiled[options.constraint_hash] = grammar
        return grammar

    def writer(self, options: ReplyOptions, grammar: Grammar | None) -> FreeWriter:
        if grammar is None:
            return FreeWriter(self._sampler, self._vocabulary, options.sampling)
        return GrammarWriter(
            self._sampler, self._vocabulary, options.sampling, grammar.start, self._index, self._habits
        )

    async def write(self, turn: Turn, prompt: Prompt, options: ReplyOptions, writer: FreeWriter) -> Written:
        length = len(prompt.tokens)
        room = min(options.max_tokens, prompt.window - length)
        opening = writer.opening
        job = Job(
            turn.caller.uid,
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
        )
        text = ReplyText(options.stops, OPEN_TAG if options.tools else None)
        listener = _ReplyListener(turn, job, text, self._vocabulary.piece, self._token_gap)
        turn.progress.prompt_tokens = listener.heard = length
        if opening.done or len(opening.tokens) >= room:
            # The grammar alone has said all that there is room for.
            listener.on_tokens([])
            finish = "stop" if opening.done and len(opening.tokens) <= room else "length"
        else:
            finish = await turn.compute(job, listener)
        turn.say(text.flush())
        calls = parse_calls(text.calls) if text.calls else []
        return Written("tool_calls" if calls and finish == "stop" else finish, calls, turn.progress.tokens)

    def message(self, text: str, written: Written) -> Message:
        """The reply as the history keeps it. Tokenizes, so it runs on a text worker."""
        if not written.tool_calls:
            return Message("assistant", text, tokens=self._vocabulary.respell(written.tokens, text))
        # After `length`, the tokens end in half a call, so the template writes the whole ones instead.
        return Message(
            "assistant", text, written.tool_calls, written.tokens if written.finish == "tool_calls" else None
        )


class _ReplyListener(JobListener):
    def __init__(
        self, turn: Turn, job: Job, text: ReplyText, piece: Callable[[int], bytes], token_gap: Timing
    ) -> None:
        super().__init__(turn)
        self._job = job
        self._text = text
        self._piece = piece
        self._token_gap = token_gap
        self.heard = 0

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
            progress.tokens.append(token)
            turn.say(self._text.feed(self._piece(token)))
            if self._text.stopped:
                break
        self.heard = len(job.tokens)
        if self._text.stopped:
            # The job ends here as if out of room, which keeps its KV for the history.
            job.max_length = len(job.tokens)

    def on_end(self, outcome: str | Exception) -> None:
        super().on_end("stop" if self._text.stopped else outcome)
