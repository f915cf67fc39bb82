"""llmuxctl's exit codes, grouped by what a script should do next."""

from enum import IntEnum

from llmuxd.protocol.errors import Code, LlmuxdError

# llmuxctl's own error codes.
UNFINISHED = "unfinished"  # a reply ended before it was usable
SYSTEM = "system"  # a failure outside the daemon
BELOW_MINIMUM = "below_minimum"  # of `eval --min`


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    BAD_INPUT = 2  # as argparse's
    UNREACHABLE = 3
    NOT_FOUND = 4
    BUSY = 5
    TIMEOUT = 6
    UNFINISHED = 7
    FORBIDDEN = 8
    INTERRUPTED = 130  # as if killed by SIGINT
    PIPE_CLOSED = 141  # as if killed by SIGPIPE


_BY_CODE: dict[str, Exit] = {
    Code.INVALID_REQUEST: Exit.BAD_INPUT,
    Code.TOO_LARGE: Exit.BAD_INPUT,
    Code.CONTEXT_OVERFLOW: Exit.BAD_INPUT,
    Code.DISCONNECTED: Exit.UNREACHABLE,
    Code.SHUTTING_DOWN: Exit.UNREACHABLE,
    Code.NOT_FOUND: Exit.NOT_FOUND,
    Code.FORBIDDEN: Exit.FORBIDDEN,
    Code.BUSY: Exit.BUSY,
    Code.OUT_OF_MEMORY: Exit.BUSY,
    Code.TIMEOUT: Exit.TIMEOUT,
    UNFINISHED: Exit.UNFINISHED,
}


def exit_code(error: LlmuxdError) -> Exit:
    return _BY_CODE.get(error.code, Exit.FAILED)


def bad_input(message: str) -> LlmuxdError:
    return LlmuxdError(Code.INVALID_REQUEST, message)


def failure(message: str) -> LlmuxdError:
    return LlmuxdError(SYSTEM, message)
