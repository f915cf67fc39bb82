"""Checks that what arrived as msgpack is JSON, and within the limits on a schema."""

import json
import math
from typing import Any

from llmuxd.daemon.decoding.structured.compilation import MAX_NESTING, invalid, too_large
from llmuxd.daemon.decoding.structured.numerals import LARGEST_INTEGER, SMALLEST_INTEGER
from llmuxd.protocol.limits import Limits


def checked_json(value: Any, parameter: str, limits: Limits) -> bytes:
    """The value as compact JSON, with its keys in their order."""
    max_depth = min(limits.schema_depth, MAX_NESTING)
    # Never more than the real size, and known early, so a huge value is refused without being read.
    least_size, pending = 0, [(value, 1)]
    while pending:
        item, depth = pending.pop()
        least_size += len(item) if isinstance(item, str | list | dict) else 1
        _check_size(least_size, parameter, limits)
        if isinstance(item, list | dict):
            if depth > max_depth:
                raise too_large(f"'{parameter}' is nested more than {max_depth} levels deep", max_depth)
            if isinstance(item, dict) and not all(isinstance(key, str) for key in item):
                raise invalid(f"'{parameter}' is not JSON: it has a key that is not a string")
            children = [*item, *item.values()] if isinstance(item, dict) else item
            pending.extend((child, depth + 1) for child in children)
        elif not _is_scalar(item):
            kind = "a number out of range" if isinstance(item, int | float) else type(item).__name__
            raise invalid(f"'{parameter}' is not JSON: it holds {kind}")
    return checked_text(json.dumps(value, ensure_ascii=False, separators=(",", ":")), parameter, limits)


def checked_text(text: str, parameter: str, limits: Limits) -> bytes:
    try:
        data = text.encode()
    except UnicodeEncodeError:
        raise invalid(f"'{parameter}' is not valid Unicode") from None
    _check_size(len(data), parameter, limits)
    return data


def _check_size(size: int, parameter: str, limits: Limits) -> None:
    if size > limits.schema_bytes:
        raise too_large(f"'{parameter}' is larger than {limits.schema_bytes} bytes", limits.schema_bytes)


def _is_scalar(item: Any) -> bool:
    if isinstance(item, int):
        return SMALLEST_INTEGER <= item <= LARGEST_INTEGER
    return math.isfinite(item) if isinstance(item, float) else item is None or isinstance(item, str)
