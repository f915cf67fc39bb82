"""How much memory decoded values take."""

import sys

_ALIGNMENT = 16


def weigh(value: object) -> int:
    """Bytes held by text, numbers, and lists and maps of them. Any that are shared count each time."""
    if value is None or value is True or value is False:
        return 0
    size = sys.getsizeof(value)
    if isinstance(value, str) and not value.isascii():
        # Once SQLite or msgpack has seen such a string, Python keeps its UTF-8 beside it.
        size += len(value.encode(errors="replace"))
    elif isinstance(value, dict):
        size += sum(map(weigh, value)) + sum(map(weigh, value.values()))
    elif isinstance(value, (list, tuple)):
        size += sum(map(weigh, value))
    return size + -size % _ALIGNMENT
