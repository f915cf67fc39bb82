"""The errors that cross the wire."""

from enum import StrEnum
from typing import Any


class Code(StrEnum):
    INVALID_REQUEST = "invalid_request"
    UNKNOWN_METHOD = "unknown_method"
    NOT_FOUND = "not_found"
    FORBIDDEN = "forbidden"
    TOO_LARGE = "too_large"
    CONTEXT_OVERFLOW = "context_overflow"
    BUSY = "busy"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    STORAGE = "storage"
    SHUTTING_DOWN = "shutting_down"
    INTERNAL = "internal"
    # Never sent: a client raises it when it cannot reach the daemon or loses it.
    DISCONNECTED = "disconnected"


class LlmuxdError(Exception):
    """A refused or failed request. `details` holds the numbers that explain it."""

    def __init__(self, code: Code | str, message: str, /, **details: Any) -> None:
        super().__init__(code, message)
        # A plain string, so that a code from a newer daemon still arrives. It compares equal to its Code.
        self.code: str = code.value if isinstance(code, Code) else code
        self.message = message
        self.details = details

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
