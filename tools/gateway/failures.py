"""Errors in OpenAI's shape."""

from typing import Any

from llmuxd.protocol.errors import Code, LlmuxdError

_STATUS_BY_CODE: dict[str, int] = {
    Code.INVALID_REQUEST: 400,
    Code.CONTEXT_OVERFLOW: 400,
    Code.FORBIDDEN: 403,
    Code.NOT_FOUND: 404,
    Code.TOO_LARGE: 413,
    Code.BUSY: 429,
    Code.OUT_OF_MEMORY: 503,
    Code.SHUTTING_DOWN: 503,
    Code.DISCONNECTED: 503,
    Code.TIMEOUT: 504,
}
# Frameworks look for OpenAI's names, to know that they should shorten the prompt or try another model.
_OPENAI_CODES: dict[str, str] = {
    Code.CONTEXT_OVERFLOW: "context_length_exceeded",
    Code.NOT_FOUND: "model_not_found",
}
_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Failure(Exception):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_ms: int | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = _TYPE_BY_STATUS.get(status, "server_error" if status >= 500 else "invalid_request_error")
        self.body: dict[str, Any] = {
            "error": {"message": message, "type": kind, "param": param, "code": code}
        }
        self.headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if status == 504 or (status, param) == (503, "model"):
            # OpenAI's clients would otherwise try twice more: past the caller's deadline, or for a model
            # that can never fit.
            self.headers["X-Should-Retry"] = "false"
        if retry_after_ms is not None:
            self.headers["Retry-After"] = str(int(-(-retry_after_ms // 1000)))
            self.headers["Retry-After-Ms"] = str(retry_after_ms)


def invalid(param: str, problem: str) -> Failure:
    return Failure(400, "invalid_request", f"{param} {problem}", param=param)


def busy(reason: str) -> Failure:
    return Failure(429, "busy", reason, retry_after_ms=1000)


def from_daemon(error: LlmuxdError) -> Failure:
    code = _OPENAI_CODES.get(error.code, error.code)
    status = _STATUS_BY_CODE.get(error.code, 500)
    param, retry_after_ms = map(error.details.get, ("parameter", "retry_after_ms"))
    return Failure(status, code, error.message, param=param, retry_after_ms=retry_after_ms)
