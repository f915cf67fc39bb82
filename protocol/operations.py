"""The clients' methods, written once for both kinds of client.

Each only describes its requests. `@operation` makes it return the result on a blocking client and a coroutine
on an asyncio one, for type checkers too.
"""

import functools
from collections.abc import Callable, Coroutine, Mapping, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Concatenate, Protocol, Unpack, overload

from llmuxd.protocol.batches import in_batches
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.exchange import TURNS, Call, Steps
from llmuxd.protocol.shapes import (
    Appended,
    ChatMessage,
    ChatOptions,
    Choice,
    Classification,
    CollectionInfo,
    GenerateOptions,
    Hello,
    Hit,
    PackedVectors,
    Reply,
    Scheduling,
    Stored,
    unpack_vector,
)
lazy from llmuxd.protocol.status import Diagnostics, ModelInfo, SessionInfo, Status

if TYPE_CHECKING:  # a Protocol would resolve lazy imports, and a blocking client would pay for asyncio
    from llmuxd.protocol.async_link import AsyncLink
    from llmuxd.protocol.link import Link


class _Blocking(Protocol):
    _link: Link


class _Asyncio(Protocol):
    _link: AsyncLink


class _Operation[**P, T](Protocol):
    @overload
    def __get__(self, instance: _Blocking, owner: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, instance: _Asyncio, owner: type) -> Callable[P, Coroutine[Any, Any, T]]: ...


def operation[**P, T](describe: Callable[Concatenate[Any, P], Call[T] | Steps[T]]) -> _Operation[P, T]:
    @functools.wraps(describe)
    def method(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        work = describe(self, *args, **kwargs)
        return self._link.run(work) if isinstance(work, Call) else self._link.run_steps(work)

    return method


def _as_is(result: Any) -> Any:
    return result


def _nothing(result: Any) -> None:
    return None


def _reply(result: dict[str, Any]) -> Reply:
    return Reply(**{field: result[field] for field in Reply._fields if field in result})


def _appended(result: dict[str, Any]) -> Appended:
    tokens = Appended(result["tokens"])
    tokens.dropped_turns = result["dropped_turns"]
    return tokens


def _choice(result: dict[str, Any]) -> Choice:
    return Choice._make(result[field] for field in Choice._fields)


def _classification(result: dict[str, Any]) -> Classification:
    return Classification._make(result[field] for field in Classification._fields)


def _hits(result: dict[str, Any]) -> list[Hit]:
    return [Hit._make(hit[field] for field in Hit._fields) for hit in result["hits"]]


def request[T](method: str, read: Callable[[Any], T] = _as_is, /, **params: Any) -> Call[T]:
    given = {name: value for name, value in params.items() if value is not None}
    return Call(method, given, read, is_turn=method in TURNS)


def generate_call(messages: Sequence[Mapping[str, Any]] | None, options: GenerateOptions) -> Call[Reply]:
    return request("generate", _reply, messages=messages, **options)


def abort_call(turn: Call[Reply], keep_chars: int | None, keep_bytes: int | None) -> Call[int]:
    """Ends this turn alone. Keeping text is the session's business, and ends its waiting turns too."""
    count = itemgetter("aborted")
    if keep_chars is None and keep_bytes is None:
        return request("cancel", count, stream=turn.tag)
    if "session" not in turn.params:
        raise LlmuxdError(Code.INVALID_REQUEST, "generate has no history to keep text in")
    keep = {"keep_chars": keep_chars, "keep_bytes": keep_bytes}
    return request("session.abort", count, session=turn.params["session"], stream=turn.tag, **keep)


def _embed_steps(texts: Sequence[str], model: str | None, settings: Scheduling) -> Steps[PackedVectors]:
    whole: Call[dict[str, Any]] = request("embed", texts=texts, model=model, encoding="float32", **settings)
    results = yield from in_batches(whole, "texts")
    vectors = [vector for result in results for vector in result["vectors"]]
    return PackedVectors(vectors, sum(result["usage"]["prompt_tokens"] for result in results))


class ClientOperations:
    @operation
    def call(self, method: str, /, **params: Any) -> Call[dict[str, Any]]:
        """Any method, with its parameters and result as they are on the wire."""
        return Call(method, params, _as_is)

    @operation
    def hello(self, *, operator: bool | None = None) -> Call[Hello]:
        return request("hello", operator=operator)

    @operation
    def status(self) -> Call[Status]:
        return request("status")

    @operation
    def metrics(self) -> Call[str]:
        """The metrics in Prometheus's text format."""
        return request("metrics", itemgetter("text"))

    @operation
    def diagnostics(self) -> Call[Diagnostics]:
        return request("diagnostics")

    @operation
    def sessions(self) -> Call[list[SessionInfo]]:
        return request("session.list", itemgetter("sessions"))

    @operation
    def models(self) -> Call[list[ModelInfo]]:
        return request("models", itemgetter("models"))

    @operation
    def sleep(self, hold: bool | None = None) -> Call[int]:
        """Frees every model, and gives the bytes still resident. A hold lasts until `wake` or `close`."""
        return request("sleep", itemgetter("resident_bytes"), hold=hold)

    @operation
    def wake(self, model: str | None = None) -> Call[None]:
        """Ends a hold, and returns once the model is loaded."""
        return request("wake", _nothing, model=model)

    @operation
    def tokenize(self, text: str, model: str | None = None) -> Call[list[int]]:
        return request("tokenize", itemgetter("tokens"), text=text, model=model)

    @operation
    def generate(
        self, messages: Sequence[Mapping[str, Any]] | None = None, **options: Unpack[GenerateOptions]
    ) -> Call[Reply]:
        """One reply to `messages`, or to a raw `prompt`, without a session."""
        return generate_call(messages, options)

    @operation
    def embed(
        self, texts: Sequence[str], model: str | None = None, **settings: Unpack[Scheduling]
    ) -> Steps[list[list[float]]]:
        """A vector of unit length for each text, however many there are."""
        embedded = yield from _embed_steps(texts, model, settings)
        return list(map(unpack_vector, embedded.vectors))

    @operation
    def embed_packed(
        self, texts: Sequence[str], model: str | None = None, **settings: Unpack[Scheduling]
    ) -> Steps[PackedVectors]:
        """`embed` in an eighth of the memory, with the count of tokens."""
        return _embed_steps(texts, model, settings)

    @operation
    def collections(self) -> Call[list[CollectionInfo]]:
        return request("collection.list", itemgetter("collections"))


class CollectionOperations:
    name: str

    @operation
    def put(
        self,
        items: Sequence[Mapping[str, Any]],
        *,
        model: str | None = None,
        replace: bool | None = None,
        **settings: Unpack[Scheduling],
    ) -> Steps[Stored]:
        """Adds or updates items of `text`, `label` and `id`. With `replace`, it drops all the others."""
        whole: Call[dict[str, Any]] = request(
            "collection.put", name=self.name, items=items, model=model, replace=replace, **settings
        )
        # Each part of a replacement would drop the other parts.
        results = [(yield whole)] if replace else (yield from in_batches(whole, "items"))
        count = Stored(results[-1]["count"])
        count.embedded = sum(result["embedded"] for result in results)
        return count

    @operation
    def classify(
        self, text: str, *, threshold: float | None = None, **settings: Unpack[Scheduling]
    ) -> Call[Classification]:
        """The label whose examples are most like `text`, or None if it is like none of them."""
        return request(
            "collection.classify", _classification, name=self.name, text=text, threshold=threshold, **settings
        )

    @operation
    def search(self, text: str, limit: int | None = None, **settings: Unpack[Scheduling]) -> Call[list[Hit]]:
        """The items that are nearest to `text` in meaning, best first."""
        return request("collection.search", _hits, name=self.name, text=text, limit=limit, **settings)

    @operation
    def remove(self, ids: Sequence[str] | None = None) -> Call[int]:
        """Removes those items, and counts the rest. Without `ids`, it erases the collection."""
        return request("collection.remove", itemgetter("count"), name=self.name, ids=ids)


class SessionOperations:
    def __init__(self, opened: dict[str, Any], name: str | None) -> None:
        self.id: int = opened["session"]
        self.resumed: bool = opened.get("resumed", False)
        # The tokens that describe tools, and all that never leave the window. A fork is not told.
        self.tool_tokens: int | None = opened.get("tool_tokens")
        self.system_tokens: int | None = opened.get("system_tokens")
        self.name = name
        self._latest_turn: Call[Reply] | None = None

    def _chat_call(self, text: str | None, options: ChatOptions) -> Call[Reply]:
        self._latest_turn = request("session.chat", _reply, session=self.id, text=text, **options)
        return self._latest_turn

    def _fork_call(self, name: str | None) -> Call[dict[str, Any]]:
        return request("session.fork", session=self.id, name=name)

    @staticmethod
    def _raise_unless_gone(error: LlmuxdError) -> None:
        if error.code not in (Code.NOT_FOUND, Code.DISCONNECTED, Code.SHUTTING_DOWN):
            raise error

    @operation
    def chat(self, text: str | None = None, **options: Unpack[ChatOptions]) -> Call[Reply]:
        """One turn. Without `text`, the model answers what was appended, such as a tool's result."""
        return self._chat_call(text, options)

    @operation
    def append(
        self, role: str, text: str | None = None, *, tool_calls: Sequence[Mapping[str, Any]] | None = None
    ) -> Call[Appended]:
        """Adds a message without asking for a reply. The result is the token count, with `dropped_turns`."""
        return request(
            "session.append", _appended, session=self.id, role=role, text=text, tool_calls=tool_calls
        )

    @operation
    def choose(self, text: str, options: Sequence[str], **settings: Unpack[Scheduling]) -> Call[Choice]:
        """Scores `options` as replies to `text`. The history is unchanged."""
        return request("session.choose", _choice, session=self.id, text=text, options=options, **settings)

    @operation
    def abort(self, *, keep_chars: int | None = None, keep_bytes: int | None = None) -> Call[int]:
        """Ends the running and waiting turns and counts them. `keep_*` keeps some of the latest reply."""
        if (keep_chars is None and keep_bytes is None) or self._latest_turn is None:
            return request("session.abort", itemgetter("aborted"), session=self.id)
        return abort_call(self._latest_turn, keep_chars, keep_bytes)

    @operation
    def reset(self) -> Call[None]:
        return request("session.reset", _nothing, session=self.id)

    @operation
    def history(self) -> Call[list[ChatMessage]]:
        return request("session.history", itemgetter("messages"), session=self.id)

    @operation
    def info(self) -> Call[SessionInfo]:
        return request("session.info", session=self.id)

    @operation
    def close(self) -> Call[None]:
        """Erases the session, even a named one."""
        return request("session.close", _nothing, session=self.id)
