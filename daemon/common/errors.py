"""How the daemon refuses a model or a parameter, and how it reports its own bugs."""

import logging
import traceback
from typing import Any

from llmuxd.protocol.errors import Code, LlmuxdError

log = logging.getLogger(__name__)


class StartupError(Exception):
    """The daemon, or one of its models, cannot start. The message says why, and what to do about it."""


def log_fault(error: BaseException) -> None:
    # The exception's message is left out, since it may quote a client's text.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)).rstrip())


def as_error(error: BaseException) -> LlmuxdError:
    if isinstance(error, LlmuxdError):
        return error.with_traceback(None)
    log_fault(error)
    code = Code.OUT_OF_MEMORY if isinstance(error, MemoryError) else Code.INTERNAL
    return LlmuxdError(code, f"the daemon failed with {type(error).__name__}; its log has the place")


def invalid(name: str, problem: str, **details: Any) -> LlmuxdError:
    return LlmuxdError(Code.INVALID_REQUEST, f"{name} {problem}", parameter=name, **details)


def wrong_kind(name: str, kind: str, wanted: str) -> LlmuxdError:
    nouns = {"chat": "a chat model", "embedding": "an embedding model", "adapter": "an adapter"}
    return invalid("model", f"{name} is not {nouns[wanted]}, but {nouns[kind]}")


def copy_of(error: LlmuxdError) -> LlmuxdError:
    """An error that is raised many times would collect their tracebacks, and the requests in those."""
    return LlmuxdError(error.code, error.message, **error.details)
