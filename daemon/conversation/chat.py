"""The methods that run the model: chat, choose and generate, with cancel and tokenize."""

import contextlib
from collections.abc import Awaitable, Callable

from llmuxd.daemon.common.origin import PRIORITIES
from llmuxd.daemon.common.tokens import Tokens, common_prefix
from llmuxd.daemon.conversation.choice import BranchPoint
from llmuxd.daemon.conversation.generation import Prompt, ReplyOptions
from llmuxd.daemon.conversation.operation import Caller, Operation, Result
from llmuxd.daemon.conversation.reply_options import reply_options
from llmuxd.daemon.conversation.services import Handler, Services, at_once
from llmuxd.daemon.conversation.session import LatestTurn, Session
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.conversation.turn import Delivery, Turn
from llmuxd.daemon.conversation.turn_queue import outcome_of
from llmuxd.daemon.conversation.window import Fit, extending_work
from llmuxd.daemon.decoding.pickers import FreeWriter
from llmuxd.daemon.server.params import Params, invalid
from llmuxd.daemon.storage.history import MESSAGE_BYTES, History, Message, Preamble
from llmuxd.daemon.storage.transcripts import Receipt, Settings
from llmuxd.protocol.errors import Code, LlmuxdError

# Memory for a token of a running turn: the prompt and the job's copy of it, or a piece of the reply.
_PROMPT_TOKEN_BYTES = 8
_REPLY_TOKEN_BYTES = 32


def _delivery(params: Params, priority: str) -> Delivery:
    rank = PRIORITIES[params.get("priority", priority)]
    return Delivery(rank, params.get("timeout_ms"), params.get("stream"), params.get("notify", True))


def _trimmed_bytes(fit: Fit) -> int:
    """A trimmed history has tokens of its own, which are not yet the session's."""
    return 4 * len(fit.base.prefix) if fit.dropped_turns else 0


class TurnMethods:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._workers = services.workers
        self._generator = services.generator
        self._prompter = services.windows.prompter
        self.handlers: dict[str, Handler] = {
            "session.chat": self.chat,
            "session.choose": self.choose,
            "generate": self.generate,
            "cancel": self.cancel,
            "tokenize": self.tokenize,
        }

    def _create_turn(
        self, caller: Caller, session: Session, params: Params, work: Callable[[Turn], Awaitable[Result]]
    ) -> Turn:
        desk, limit = self._services.desk, self._services.limits.waiting_turns_per_session
        if sum(not turn.begun for turn in session.turns) >= limit:
            raise desk.busy(f"{limit} turns are already waiting in this session", limit=limit)
        return desk.create(caller, _delivery(params, session.settings.priority), work)

    def _writer(self, options: ReplyOptions) -> tuple[FreeWriter, int]:
        grammar = self._generator.grammar(options)
        return self._generator.writer(options, grammar), grammar.weight if grammar else 0

    def _hold(self, turn: Turn, prompt: Prompt, max_tokens: int, other_bytes: int) -> None:
        other_bytes += turn.charge.size
        reply_tokens = min(max_tokens, prompt.window - len(prompt.tokens))
        size = _PROMPT_TOKEN_BYTES * len(prompt.tokens) + _REPLY_TOKEN_BYTES * reply_tokens
        self._services.desk.hold(turn.charge, size + other_bytes)

    def _prompt(self, session: Session, fit: Fit) -> Prompt:
        self._services.read_ahead.cancel(session)
        history_length = common_prefix(fit.base.prefix, fit.prompt)
        system_length = min(fit.base.system_length, history_length)
        window = self._services.window(session).tokens
        return Prompt(fit.prompt, window, session.owner, system_length, history_length)

    def chat(self, caller: Caller, params: Params) -> Turn:
        session = self._services.registry.get(caller, params["session"])
        turn = self._create_turn(
            caller, session, params, lambda turn: self._chat(turn, session, params, latest)
        )
        turn.adds_to_history = True
        asked = (Message("user", params["text"]),) if "text" in params else ()
        latest = LatestTurn(turn.delivery.stream, params.get("turn_id"), asked, turn.progress)

        def remember_if_cut_short(_: Operation) -> None:
            # Here and not in `_chat`, because an abort can come before any of that has run.
            if turn.begun and not session.closed and outcome_of(turn) in ("aborted", Code.TIMEOUT):
                session.latest = latest

        turn.on_finish.append(remember_if_cut_short)
        self._services.registry.enqueue(session, turn)
        return turn

    async def _chat(self, turn: Turn, session: Session, params: Params, latest: LatestTurn) -> Result:
        keeper, origin, turn_id = self._services.keeper, turn.origin, latest.turn_id
        old = await self._services.usable_history(session, origin)
        if session.receipt and session.receipt.turn_id == turn_id:
            stored, last = session.receipt.reply, old.messages[-1]
            turn.states.move(TurnState.COMPLETING)
            turn.say(stored["text"])
            if (last.role, last.text, last.tool_calls or []) == (
                "assistant",
                stored["text"],
                stored["tool_calls"],
            ):
                session.latest, latest.committed = latest, True
            return stored
        asked = latest.asked
        if not asked and (not old.messages or old.messages[-1].role == "assistant"):
            raise invalid("text", "is required, unless the history ends with a user's or a tool's message")
        options = reply_options(params, old.preamble)
        window = self._services.window(session)
        room = window.reply_room(options.max_tokens)
        keeper.make_room(session, origin, old.weight + sum(message.weight for message in asked))

        def prepare() -> tuple[Fit, FreeWriter, int]:
            writer, grammar_bytes = self._writer(options)
            # JSON's layout takes room beyond `max_tokens`. Old turns make way for it, but it refuses no turn.
            if (roomy := window.reply_room(writer.most_tokens(options.max_tokens))) > room:
                with contextlib.suppress(LlmuxdError):
                    return window.fit(old, asked, roomy), writer, grammar_bytes
            return window.fit(old, asked, room), writer, grammar_bytes

        asked_bytes = sum(message.size for message in asked)
        size = self._generator.work_size(options, window.fitting_work(old, asked_bytes, room))
        fit, writer, grammar_bytes = await self._workers.run(origin, size, prepare)
        prompt = self._prompt(session, fit)
        self._hold(turn, prompt, options.max_tokens, grammar_bytes + _trimmed_bytes(fit))
        session.latest = latest
        written = await self._generator.write(turn, prompt, options, writer)
        turn.states.move(TurnState.COMPLETING)
        reply = turn.reply(written.finish) | written.fields | {"dropped_turns": fit.dropped_turns}

        def extend() -> History:
            return self._prompter.extend(
                fit.base, (*asked, self._generator.message(turn.progress.text, written))
            )

        history = await self._workers.run(
            origin, extending_work(fit.base, asked_bytes + len(turn.progress.text)), extend
        )
        receipt = session.receipt if turn_id is None else Receipt(turn_id, reply)
        await keeper.commit(session, origin, history, receipt)
        session.latest, latest.committed = latest, True
        session.counters["dropped_turns"] += fit.dropped_turns
        # The next turn is taken to be somewhat longer than this one.
        next_turn_tokens = 2 * (len(fit.prompt) - len(fit.base.prefix)) + room
        self._services.read_ahead.plan(session, origin.client, top_up=True, next_turn_tokens=next_turn_tokens)
        return reply

    def choose(self, caller: Caller, params: Params) -> Turn:
        size = sum(len(option.encode()) for option in params["options"])
        if size > self._services.limits.history_bytes:
            raise invalid(
                "options", "are too long together", asked=size, limit=self._services.limits.history_bytes
            )
        session = self._services.registry.get(caller, params["session"])
        turn = self._create_turn(caller, session, params, lambda turn: self._choose(turn, session, params))
        turn.aborted_extras = {"choice": None, "index": None, "probabilities": []}
        self._services.registry.enqueue(session, turn)
        return turn

    async def _choose(self, turn: Turn, session: Session, params: Params) -> Result:
        history = await self._services.usable_history(session, turn.origin)
        options, asked = params["options"], Message("user", params["text"])
        window = self._services.window(session)

        def prepare() -> tuple[Fit, list[BranchPoint]]:
            points = self._services.chooser.branch_points(options)
            return window.fit(history, [asked], max(len(point.path) for point in points) + 1), points

        sizes = [len(option.encode()) for option in options]
        size = window.fitting_work(history, asked.size, max(sizes) + 1) + sum(sizes)
        fit, points = await self._workers.run(turn.origin, size, prepare)
        prompt = self._prompt(session, fit)
        self._hold(
            turn, prompt, 1, _PROMPT_TOKEN_BYTES * len(prompt.tokens) + 4 * sum(sizes) + _trimmed_bytes(fit)
        )
        probabilities = await self._services.chooser.probabilities(turn, prompt, points, len(options))
        turn.states.move(TurnState.COMPLETING)
        index = max(range(len(options)), key=probabilities.__getitem__)
        reply = turn.reply("stop")
        choice = {"choice": options[index], "index": index, "probabilities": probabilities}
        return choice | {name: reply[name] for name in ("usage", "timing")}

    def generate(self, caller: Caller, params: Params) -> Turn:
        if ("messages" in params) == ("prompt" in params):
            raise invalid("messages", "or prompt is required, and only one of them")
        if "prompt" in params and params.get("tools"):
            raise invalid("tools", "need messages, since a raw prompt bypasses the chat template")
        messages = [
            Message(entry["role"], entry["text"], entry.get("tool_calls"))
            for entry in params.get("messages", ())
        ]
        system = messages.pop(0).text if messages and messages[0].role == "system" else None
        preamble = Preamble(system, self._services.tools(params))
        options = reply_options(params, preamble)
        window = self._services.windows.of(Settings())
        history, prompt_bytes = History(preamble, tuple(messages)), len(params.get("prompt", "").encode())
        window.require(0, 0, history.size + prompt_bytes)

        def prepare() -> tuple[Tokens, FreeWriter, int]:
            vocabulary = self._services.vocabulary
            if "prompt" in params:
                tokens = vocabulary.with_bos(vocabulary.encode(params["prompt"]))
            else:
                tokens = self._prompter.whole_prompt(preamble, messages)
            window.require(len(tokens), window.reply_room(options.max_tokens))
            return tokens, *self._writer(options)

        async def work(turn: Turn) -> Result:
            self._services.desk.hold(turn.charge, MESSAGE_BYTES * len(messages))
            size = self._generator.work_size(options, history.work_size + prompt_bytes)
            tokens, writer, grammar_bytes = await self._workers.run(turn.origin, size, prepare)
            prompt = Prompt(tokens, window.tokens)
            self._hold(turn, prompt, options.max_tokens, grammar_bytes)
            written = await self._generator.write(turn, prompt, options, writer)
            turn.states.move(TurnState.COMPLETING)
            return turn.reply(written.finish) | written.fields

        turn = self._services.desk.create(caller, _delivery(params, "normal"), work)
        turn.begin()
        return turn

    def cancel(self, caller: Caller, params: Params) -> Result:
        turns = [
            turn
            for turn in caller.operations
            if isinstance(turn, Turn) and turn.delivery.stream == params["stream"]
        ]
        return {"aborted": sum(turn.abort() for turn in turns)}

    def tokenize(self, caller: Caller, params: Params) -> Operation:
        vocabulary, text = self._services.vocabulary, params["text"]

        def encode() -> Result:
            # One object for each id, or the list would take forty bytes a token.
            ids: dict[int, int] = {}
            return {"tokens": [ids.setdefault(id, id) for id in vocabulary.encode(vocabulary.escape(text))]}

        origin = self._services.registry.origin(caller, params)
        return at_once(caller, lambda: self._workers.run(origin, len(text.encode()), encode))
