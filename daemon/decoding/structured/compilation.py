"""What one run of a compiler shares: a bound on its work, and the pieces it has already built."""

import contextlib
import functools
import gc
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, cast

from llmuxd.protocol.errors import Code, LlmuxdError

# A unit is about a microsecond and some tens of bytes, until the compilation ends.
MAX_WORK = 100_000
# Parsers recurse once for each bracket, so no setting may take them near the interpreter's limit.
MAX_NESTING = 64


class UnenforceableError(LlmuxdError):
    """A schema is well formed, but the compiler cannot hold a reply to it."""

    reason = ""


@dataclass
class Compilation:
    max_depth: int
    work: int = 0
    built: dict[Hashable, Any] = field(default_factory=dict)
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


_current: ContextVar[Compilation] = ContextVar("compilation")
current = _current.get


@contextlib.contextmanager
def compiling(max_depth: int) -> Iterator[None]:
    token = _current.set(Compilation(min(max_depth, MAX_NESTING)))
    try:
        with current().cleanup:
            yield
    except LlmuxdError as error:
        traceback.clear_frames(error.__traceback__)  # they hold all that was built
        raise
    finally:
        was_large = current().work > MAX_WORK // 4
        _current.reset(token)
        if was_large:
            gc.collect()  # or Python keeps up to 6 MiB that buffers cannot use


def spend(work: int) -> None:
    compilation = current()
    compilation.work += work
    if compilation.work > MAX_WORK:
        raise too_large("the schema or grammar is too complex to compile", MAX_WORK)


def shared[**Arguments, Result](build: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Like functools.cache, but it forgets when the compilation ends."""

    @functools.wraps(build)
    def lookup(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        built, key = current().built, (build, args, *kwargs.items())
        if key not in built:
            built[key] = build(*args, **kwargs)
        return cast(Result, built[key])

    return lookup


def invalid(message: str, **details: Any) -> LlmuxdError:
    return LlmuxdError(Code.INVALID_REQUEST, message, **details)


def too_large(message: str, limit: int) -> LlmuxdError:
    return LlmuxdError(Code.TOO_LARGE, message, limit=limit)


def unenforceable(keyword: str, reason: str = "") -> UnenforceableError:
    message = f"the schema keyword {quoted(keyword)} cannot be enforced {reason}"
    error = UnenforceableError(Code.INVALID_REQUEST, message.rstrip(), keyword=keyword)
    error.reason = reason
    return error


def quoted(name: str) -> str:
    """A client's word, short and printable enough for an error message."""
    return repr(name if len(name) <= 40 else name[:40] + "...")
