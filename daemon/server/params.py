"""Checks a request's parameters against a table."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from llmuxd.daemon.common.errors import invalid
from llmuxd.daemon.conversation.operation import Params
from llmuxd.protocol.errors import Code, LlmuxdError

Check = Callable[[str, Any], Any]

_INT64 = 2**63
_LARGEST_EXACT_FLOAT = 2**53


def check_params(
    given: Params, checks: Mapping[str, Check], required: tuple[str, ...] = (), within: str = ""
) -> Params:
    """The checked values. A nil counts as left out."""
    checked = {}
    for name, value in given.items():
        check = checks.get(name)
        if check is None:
            accepted = ", ".join(checks) or "none"
            raise invalid(within + str(name)[:64], f"is not a parameter here; accepted: {accepted}")
        if value is not None:
            checked[name] = check(within + name, value)
    for name in required:
        if name not in checked:
            raise invalid(within + name, "is required")
    return checked


def integer(least: int = -_INT64, most: int = 2 * _INT64 - 1) -> Check:
    def check(name: str, value: Any) -> int:
        # JavaScript's libraries send an integer of more than 32 bits as a float.
        if type(value) is float and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
            value = int(value)
        if type(value) is not int:
            raise invalid(name, "must be an integer")
        if not least <= value <= most:
            raise invalid(
                name,
                f"must be at least {least}" if value < least else f"must be at most {most}",
                asked=value,
                limit=least if value < least else most,
            )
        return value

    return check


def number(least: float, most: float) -> Check:
    def check(name: str, value: Any) -> float:
        if type(value) not in (int, float) or not (math.isfinite(value) and least <= value <= most):
            raise invalid(name, f"must be a number from {least:g} to {most:g}")
        return float(value)

    return check


def boolean(name: str, value: Any) -> bool:
    if type(value) is not bool:
        raise invalid(name, "must be true or false")
    return value


def text(most_bytes: int, may_be_empty: bool = True, too_long: Code = Code.TOO_LARGE) -> Check:
    def check(name: str, value: Any) -> str:
        if type(value) is not str:
            raise invalid(name, "must be a string")
        if not (value or may_be_empty):
            raise invalid(name, "must not be empty")
        if (size := len(value.encode())) > most_bytes:
            message = f"{name} is {size} bytes long, over the limit of {most_bytes}"
            raise LlmuxdError(too_long, message, parameter=name, asked=size, limit=most_bytes)
        return value

    return check


def label(most_bytes: int) -> Check:
    return text(most_bytes, may_be_empty=False, too_long=Code.INVALID_REQUEST)


def one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if value not in choices:
            raise invalid(name, f"must be one of: {', '.join(choices)}")
        return str(value)

    return check


def list_of(item: Check, least: int, most: int) -> Check:
    def check(name: str, value: Any) -> list[Any]:
        if type(value) is not list or not least <= len(value) <= most:
            raise invalid(name, f"must be an array of {least} to {most} items", limit=most)
        return [item(f"{name}[{index}]", entry) for index, entry in enumerate(value)]

    return check


def mapping(name: str, value: Any) -> Params:
    if type(value) is not dict:
        raise invalid(name, "must be a map")
    return value


def record(checks: Mapping[str, Check], required: tuple[str, ...]) -> Check:
    return lambda name, value: check_params(mapping(name, value), checks, required, f"{name}.")
