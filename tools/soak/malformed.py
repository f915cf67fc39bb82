"""What a broken client sends."""

import random
from typing import Any

from llmuxd.protocol.codec import encode_request, encode_response
from llmuxd.protocol.errors import Code
from llmuxd.tools.soak.link import Link, require
from llmuxd.tools.soak.script import WINDOW

# The method, its parameters apart from the session, and the error that is due.
_REFUSED: tuple[tuple[str, dict[str, Any], Code], ...] = (
    ("session.talk", {}, Code.UNKNOWN_METHOD),
    ("session.info", {"session": 2**53 - 1}, Code.NOT_FOUND),
    ("session.chat", {"text": 5}, Code.INVALID_REQUEST),
    ("session.chat", {"text": b"\xff"}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "colour": "red"}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "max_tokens": 0}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "temperature": float("nan")}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "grammar": "root ::= missing"}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "grammar": 'root ::= root "a"'}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "hi", "json_schema": {"$ref": "#"}}, Code.INVALID_REQUEST),
    ("session.chat", {"text": "x 1" * WINDOW}, Code.CONTEXT_OVERFLOW),
    ("session.chat", {"text": "x" * 140_000}, Code.TOO_LARGE),
    ("session.choose", {"text": "hi", "options": ["same", "same"]}, Code.INVALID_REQUEST),
    ("session.append", {"role": "narrator", "text": "hi"}, Code.INVALID_REQUEST),
)
_NOT_RPC = (
    b"GET / HTTP/1.1\r\n\r\n",
    b"\xc1",
    b"\x92\x00\x01",
    b"\x94\x00\xff\xa5hello\x90",  # a negative id
    b"\x94\x00\x01\xdb\x7f\xff\xff\xff",  # announces a string of 2 GiB
    encode_response(1, {}),
)


async def send_refused_request(link: Link, session: int, chance: random.Random) -> None:
    method, params, code = chance.choice(_REFUSED)
    call = link.call(method, (code,), **{"session": session} | params)
    result = await call
    # A turn is given its window before its grammar is compiled, and may be refused for that instead.
    require(call.error in (code, Code.CONTEXT_OVERFLOW, Code.BUSY), f"{code.value}", params, result)


async def send_garbage(link: Link, chance: random.Random) -> None:
    """Uses up the link."""
    link.may_be_lost = True
    if chance.random() < 0.3:
        request = encode_request(1, "tokenize", {"text": "x" * chance.choice((20, 20_000))})
        link.transport.write(request[: chance.randrange(1, len(request))])
        await link.hang_up()
        return
    garbage = chance.choice(_NOT_RPC)
    link.transport.write(garbage)
    await link.lost.wait()
    is_explained = link.fatal_errors in ([Code.INVALID_REQUEST], [Code.TOO_LARGE])
    require(is_explained, "one error before the connection closes", garbage, link.fatal_errors)
