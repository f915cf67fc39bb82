"""A request to `/v1/embeddings`, and its answer."""

import base64
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from llmuxd import AsyncClient, Code, LlmuxdError
from llmuxd.protocol.shapes import PackedVectors, unpack_vector
from llmuxd.tools.gateway.failures import Failure, invalid
from llmuxd.tools.gateway.parameters import json_object, named_model, without_nulls

# OpenAI's own limit.
MAX_INPUTS = 2048
_PASSED_ON = {"priority", "timeout_ms"}
_KNOWN = _PASSED_ON | {"input", "model", "encoding_format", "dimensions", "user", "keep_alive"}
_TOKENS_REFUSED = (
    "holds token ids, which mean other words to this model: send text"
    " (in LangChain, set check_embedding_ctx_length=False)"
)


class EmbeddingRequest(NamedTuple):
    texts: list[str]
    model: str | None  # as the caller named it, which may be no model's name
    as_base64: bool
    dimensions: int | None
    params: dict[str, Any]


def read_embedding_request(payload: bytes | bytearray) -> EmbeddingRequest:
    given = without_nulls(json_object(payload, "the body"))
    if unknown := given.keys() - _KNOWN:
        raise invalid(min(unknown)[:64], "is not supported")
    encoding = given.get("encoding_format", "float")
    if encoding not in ("float", "base64"):
        raise invalid("encoding_format", "must be float or base64")
    if type(given.get("dimensions", 0)) is not int:
        raise invalid("dimensions", "must be an integer")
    params = {name: given[name] for name in _PASSED_ON & given.keys()}
    texts = _texts(given.get("input"))
    return EmbeddingRequest(texts, named_model(given), encoding == "base64", given.get("dimensions"), params)


def _texts(value: Any) -> list[str]:
    texts = [value] if isinstance(value, str) else value
    if not isinstance(texts, list) or not texts:
        raise invalid("input", "must be a string, or an array of at least one string")
    for index, text in enumerate(texts):
        if type(text) in (int, list):
            raise invalid("input", _TOKENS_REFUSED)
        if not isinstance(text, str):
            raise invalid(f"input[{index}]", "must be a string")
    if len(texts) > MAX_INPUTS:
        raise invalid("input", f"has {len(texts)} strings, over the limit of {MAX_INPUTS}")
    return texts


async def embed(client: AsyncClient, request: EmbeddingRequest, model: str | None) -> PackedVectors:
    try:
        if request.dimensions is not None:
            [sample] = await client.embed([""], model, **request.params)
            if len(sample) != request.dimensions:
                raise invalid("dimensions", f"must be {len(sample)} or left out: vectors are never shortened")
        return await client.embed_packed(request.texts, model, **request.params)
    except LlmuxdError as error:
        if error.code != Code.TOO_LARGE or "index" not in error.details:
            raise
        where = "input[{index}]".format_map(error.details)
        problem = "has {asked} tokens, and the model reads at most {limit}".format_map(error.details)
        raise Failure(400, "context_length_exceeded", f"{where} {problem}: split it", param=where) from None


def answer_pieces(request: EmbeddingRequest, model: str, embedded: PackedVectors) -> Iterator[str]:
    """The body, a vector at a time: as Python's floats and then as JSON, they take 15 times the memory."""
    usage = dict.fromkeys(("prompt_tokens", "total_tokens"), embedded.prompt_tokens)
    yield json.dumps({"object": "list", "model": model, "usage": usage}).removesuffix("}") + ', "data": ['
    for index, packed in enumerate(embedded.vectors):
        vector = base64.b64encode(packed).decode() if request.as_base64 else unpack_vector(packed)
        entry = {"object": "embedding", "index": index, "embedding": vector}
        yield (", " if index else "") + json.dumps(entry)
    yield "]}"
