"""The methods that run a model: chat, choose and generate, with cancel and tokenize."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.common.origin import PRIORITIES
from llmuxd.daemon.common.tokens import Tokens, common_prefix
from llmuxd.daemon.conversation.adapted import tuned_model, with_tuned
from llmuxd.daemon.conversation.chat_model import ChatModel
from llmuxd.daemon.conversation.choice import BranchPoint
from llmuxd.daemon.conversation.generation import Prompt, ReplyOptions
from llmuxd.daemon.conversation.messages import messages_of
from llmuxd.daemon.conversation.operation import Caller, Operation, Params, Result
from llmuxd.daemon.conversation.reply_options import reply_options, tools_of
from llmuxd.daemon.conversation.services import Services
from llmuxd.daemon.conversation.session import Session
from llmuxd.daemon.conversation.states import TurnState
from llmuxd.daemon.conversation.turn import Delivery, Exchange, Turn
from llmuxd.daemon.conversation.window import Fit, extending_work
from llmuxd.daemon.decoding.pickers import FreeWriter
from llmuxd.daemon.runtime.loading import Blueprint
from llmuxd.daemon.runtime.models import Need
from llmuxd.daemon.storage.history import MESSAGE_BYTES, History, Message, Preamble
from llmuxd.daemon.storage.transcripts import Receipt, Settings
from llmuxd.protocol.errors import LlmuxdError

# Memory for a token of a running turn: the prompt and the job's copy of it, or a piece of the reply.
_PROMPT_TOKEN_BYTES = 8
_REPLY_TOKEN_BYTES = 32


class Chat:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._histories = services.histories

    def chat(self, caller: Caller, params: Params) -> Turn:
        session = self._services.registry.get(caller, params["session"])
        asked = (Message("user", params["text"]),) if "text" in params else ()
        exchange = Exchange(params.get("stream"), params.get("turn_id"), asked)
        return self._enqueue(
            caller, session, params, lambda turn: self._chat(turn, session, params, exchange), exchange
        )

    async def _chat(self, turn: Turn, session: Session, params: Params, exchange: Exchange) -> Result:
        """The session changes only in `commit`, so a turn that ends early has nothing to undo."""
        origin, asked, turn_id = turn.origin, exchange.asked, exchange.turn_id
        model, old = await self._services.load(session, origin, Need.TURN)
        if session.receipt and session.receipt.turn_id == turn_id:
            return _repeat(turn, session, old, session.receipt, exchange)
        if not asked and (not old.messages or old.messages[-1].role == "assistant"):
            raise invalid("text", "is required, unless the history ends with a user's or a tool's message")
        options = reply_options(params, old.preamble, model.adapter is not None)
        window = model.window(session.settings)
        room = window.reply_room(options.max_tokens)
        self._histories.make_room(session, origin, old.weight + sum(message.weight for message in asked))

        def prepare() -> tuple[Fit, FreeWriter, int]:
            writer, grammar_bytes = _writer(model, options)
            # JSON's layout takes room beyond `max_tokens`. Old turns make way for it, but it refuses no turn.
            if (roomy := window.reply_room(writer.most_tokens(options.max_tokens))) > room:
                with contextlib.suppress(LlmuxdError):
                    return window.fit(old, asked, roomy), writer, grammar_bytes
            return window.fit(old, asked, room), writer, grammar_bytes

        asked_bytes = sum(message.size for message in asked)
        size = model.generator.work_size(options, window.fitting_work(old, asked_bytes, room))
        fit, writer, grammar_bytes = await model.run(origin, size, prepare, need=Need.TURN)
        prompt = self._prompt(session, model, fit)
        self._hold(turn, prompt, options.max_tokens, grammar_bytes + _trimmed_bytes(fit))
        session.remember(exchange)

        written = await model.generator.write(turn, prompt, options, writer)
        turn.move(TurnState.COMPLETING)
        reply = turn.reply(written.finish) | written.fields | {"dropped_turns": fit.dropped_turns}

        def extend() -> History:
            return model.prompter.extend(
                fit.base, (*asked, model.generator.message(turn.progress.text, written))
            )

        history = await model.run(
            origin, extending_work(fit.base, asked_bytes + len(turn.progress.text)), extend
        )
        receipt = session.receipt if turn_id is None else Receipt(turn_id, reply)
        await self._histories.commit(
            session, origin, model, history, receipt, replace(exchange, committed=True)
        )
        # The next turn is taken to be somewhat longer than this one.
        next_turn_tokens = 2 * (len(fit.prompt) - len(fit.base.prefix)) + room
        self._services.read_ahead.plan(session, origin.client, top_up=True, next_turn_tokens=next_turn_tokens)
        return reply

    def choose(self, caller: Caller, params: Params) -> Turn:
        size, limit = (
            sum(len(option.encode()) for option in params["options"]),
            self._services.limits.history_bytes,
        )
        if size > limit:
            raise invalid("options", "are too long together", asked=size, limit=limit)
        session = self._services.registry.get(caller, params["session"])
        turn = self._enqueue(caller, session, params, lambda turn: self._choose(turn, session, params))
        turn.if_aborted(choice=None, index=None, probabilities=[])
        return turn

    async def _choose(self, turn: Turn, session: Session, params: Params) -> Result:
        model, history = await self._services.load(session, turn.origin, Need.TURN)
        options, asked = params["options"], Message("user", params["text"])
        window = model.window(session.settings)

        def prepare() -> tuple[Fit, list[BranchPoint]]:
            points = model.chooser.branch_points(options)
            return window.fit(history, [asked], max(len(point.path) for point in points) + 1), points

        sizes = [len(option.encode()) for option in options]
        size = window.fitting_work(history, asked.size, max(sizes) + 1) + sum(sizes)
        fit, points = await model.run(turn.origin, size, prepare, need=Need.TURN)
        prompt = self._prompt(session, model, fit)
        self._hold(
            turn, prompt, 1, _PROMPT_TOKEN_BYTES * len(prompt.tokens) + 4 * sum(sizes) + _trimmed_bytes(fit)
        )
        probabilities = await model.chooser.probabilities(turn, prompt, points, len(options))
        turn.move(TurnState.COMPLETING)
        index = max(range(len(options)), key=probabilities.__getitem__)
        reply = turn.reply("stop")
        choice = {"choice": options[index], "index": index, "probabilities": probabilities}
        return choice | {name: reply[name] for name in ("usage", "timing")}

    def generate(self, caller: Caller, params: Params) -> Turn:
        if ("messages" in params) == ("prompt" in params):
            raise invalid("messages", "or prompt is required, and only one of them")
        if "prompt" in params and params.get("tools"):
            raise invalid("tools", "need messages, since a raw prompt bypasses the chat template")
        messages = messages_of(params, "messages")
        system = messages.pop(0).text if messages and messages[0].role == "system" else None
        history = History(Preamble(system, tools_of(params)), tuple(messages))
        # Checked at once, unless the tools may be an adapter's.
        options = None if "adapter" in params else reply_options(params, history.preamble)
        return self._services.turns.start(
            caller, _delivery(params, "normal"), lambda turn: self._generate(turn, params, history, options)
        )

    async def _generate(
        self, turn: Turn, params: Params, history: History, options: ReplyOptions | None
    ) -> Result:
        self._services.turns.hold(turn.charge, MESSAGE_BYTES * len(history.messages))
        models, name, adapter = self._services.models, params.get("model"), None
        if options is None:
            adapter = await models.adapters.get(params["adapter"], turn.origin)
            name = name or tuned_model(adapter, models.catalog)
            if "messages" in params:
                given = {"system": history.preamble.system, "tools": params.get("tools")}
                left = [part for part, value in given.items() if value is None]
                history = replace(history, preamble=with_tuned(history.preamble, adapter, left))
            options = reply_options(params, history.preamble, has_adapter=True)
        model = (await self._services.chat_models.get(name, turn.origin, Need.TURN)).adapted(adapter)
        window, prompt_bytes = model.window(Settings()), len(params.get("prompt", "").encode())
        model.require_tools(history.preamble)
        window.require(0, 0, history.size + prompt_bytes)

        def prepare() -> tuple[Tokens, FreeWriter, int]:
            vocabulary = model.runtime.blueprint.vocabulary
            if "prompt" in params:
                tokens = vocabulary.with_bos(vocabulary.encode(params["prompt"]))
            else:
                tokens = model.prompter.whole_prompt(history.preamble, history.messages)
            window.require(len(tokens), window.reply_room(options.max_tokens))
            return tokens, *_writer(model, options)

        size = model.generator.work_size(options, history.work_size + prompt_bytes)
        tokens, writer, grammar_bytes = await model.run(turn.origin, size, prepare, need=Need.TURN)
        prompt = Prompt(model.runtime, model.adapter, tokens, window.tokens)
        self._hold(turn, prompt, options.max_tokens, grammar_bytes)
        written = await model.generator.write(turn, prompt, options, writer)
        turn.move(TurnState.COMPLETING)
        return turn.reply(written.finish) | written.fields

    def cancel(self, caller: Caller, params: Params) -> Result:
        turns = [
            turn
            for turn in caller.operations
            if isinstance(turn, Turn) and turn.delivery.stream == params["stream"]
        ]
        return {"aborted": sum(turn.abort() for turn in turns)}

    def tokenize(self, caller: Caller, params: Params) -> Operation:
        origin, text = self._services.registry.origin(caller, params), params["text"]

        async def work() -> Result:
            models, need = self._services.models, Need.TOKENIZER
            runtime = await models.get(params.get("model"), need, origin.rank)
            return await models.run_text(runtime, need, origin, len(text.encode()), encode, runtime.blueprint)

        def encode(blueprint: Blueprint) -> Result:
            vocabulary = blueprint.vocabulary
            if blueprint.kind == "embedding":
                tokens = vocabulary.encode_framed(text)
            else:
                tokens = vocabulary.encode(vocabulary.escape(text))
            # One object for each id, or the list would take forty bytes a token.
            ids: dict[int, int] = {}
            return {"tokens": [ids.setdefault(id, id) for id in tokens]}

        return Operation(work)

    def _enqueue(
        self,
        caller: Caller,
        session: Session,
        params: Params,
        work: Callable[[Turn], Awaitable[Result]],
        exchange: Exchange | None = None,
    ) -> Turn:
        turns, limit = self._services.turns, self._services.limits.waiting_turns_per_session
        if sum(not turn.begun for turn in session.turns) >= limit:
            raise turns.busy(f"{limit} turns are already waiting in this session", limit=limit)
        return turns.start(caller, _delivery(params, session.settings.priority), work, session, exchange)

    def _hold(self, turn: Turn, prompt: Prompt, max_tokens: int, other_bytes: int) -> None:
        other_bytes += turn.charge.size
        reply_tokens = min(max_tokens, prompt.window - len(prompt.tokens))
        size = _PROMPT_TOKEN_BYTES * len(prompt.tokens) + _REPLY_TOKEN_BYTES * reply_tokens
        self._services.turns.hold(turn.charge, size + other_bytes)

    def _prompt(self, session: Session, model: ChatModel, fit: Fit) -> Prompt:
        self._services.read_ahead.cancel(session)
        history_length = common_prefix(fit.base.prefix, fit.prompt)
        system_length = min(fit.base.system_length, history_length)
        window = model.window(session.settings).tokens
        return Prompt(
            model.runtime, model.adapter, fit.prompt, window, session.owner, system_length, history_length
        )


def _delivery(params: Params, priority: str) -> Delivery:
    rank = PRIORITIES[params.get("priority", priority)]
    return Delivery(rank, params.get("timeout_ms"), params.get("stream"), params.get("notify", True))


def _trimmed_bytes(fit: Fit) -> int:
    """A trimmed history has tokens of its own, which are not yet the session's."""
    return 4 * len(fit.base.prefix) if fit.dropped_turns else 0


def _writer(model: ChatModel, options: ReplyOptions) -> tuple[FreeWriter, int]:
    grammar = model.generator.grammar(options)
    return model.generator.writer(options, grammar), grammar.weight if grammar else 0


def _repeat(turn: Turn, session: Session, history: History, receipt: Receipt, exchange: Exchange) -> Result:
    """Answers a `turn_id` that has been answered before."""
    stored, last = receipt.reply, history.messages[-1]
    turn.move(TurnState.COMPLETING)
    turn.say(stored["text"])
    if (last.role, last.text, last.tool_calls or []) == ("assistant", stored["text"], stored["tool_calls"]):
        session.remember(replace(exchange, committed=True))
    return stored
