"""Sets of characters, and the bytes that spell them in UTF-8 and inside a JSON string."""

import json
from collections.abc import Iterable, Iterator

from llmuxd.daemon.decoding.structured.compilation import shared, spend
from llmuxd.daemon.decoding.structured.nodes import ByteSet, Dispatch, Node, Text, choice, series

# Inclusive spans of code points, sorted and apart.
Ranges = tuple[tuple[int, int], ...]

LAST_CODE_POINT = 0x10FFFF
ANY: Ranges = ((0, 0xD7FF), (0xE000, LAST_CODE_POINT))
NON_ASCII: Ranges = ((0x80, 0xD7FF), (0xE000, LAST_CODE_POINT))
_ESCAPED_IN_JSON: Ranges = ((0, 0x1F), (0x22, 0x22), (0x5C, 0x5C))
_BY_ENCODED_LENGTH = ((0x80, 0x7FF), (0x800, 0xD7FF), (0xE000, 0xFFFF), (0x10000, LAST_CODE_POINT))


def union(spans: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if merged and low <= merged[-1][1] + 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], high)
        else:
            merged.append((low, high))
    spend(1 + len(merged) // 2)
    return tuple(merged)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), LAST_CODE_POINT]
    return tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    spend((len(first) + len(second)) // 4)
    return complement(union(complement(first) + complement(second)))


def characters_in(text: Iterable[str]) -> Ranges:
    return union((ord(character), ord(character)) for character in text)


@shared
def one_byte_of(ranges: Ranges) -> Node:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return Text(bytes([ranges[0][0]]))
    return ByteSet(sum((2 << high) - (1 << low) for low, high in ranges))


@shared
def utf8_character(ranges: Ranges) -> Node:
    options = [one_byte_of(narrow)] if (narrow := intersection(ranges, ((0, 0x7F),))) else []
    if wide := intersection(ranges, NON_ASCII):
        options.append(_wide_character(wide))
    return choice(options)


@shared
def json_character(ranges: Ranges) -> Node:
    """Each character in the one spelling that json.dumps gives it."""
    plain = utf8_character(intersection(ranges, complement(_ESCAPED_IN_JSON)))
    escaped = intersection(ranges, _ESCAPED_IN_JSON)
    return choice([plain, _escape(escaped)]) if escaped else plain


@shared
def _escape(ranges: Ranges) -> Node:
    points = (point for low, high in ranges for point in range(low, high + 1))
    return series(b"\\", choice(json.dumps(chr(point))[2:-1].encode() for point in points))


@shared
def _wide_character(ranges: Ranges) -> Node:
    options = (
        series(*(one_byte_of((span,)) for span in spans))
        for same_length in _BY_ENCODED_LENGTH
        for low, high in intersection(ranges, (same_length,))
        for spans in _byte_spans(chr(low).encode(), chr(high).encode())
    )
    return Dispatch(*options)


def _byte_spans(low: bytes, high: bytes) -> Iterator[Ranges]:
    """Splits the encodings from low to high into runs in which each byte varies on its own."""
    if not low:
        yield ()
        return
    first, last, num_rest = low[0], high[0], len(low) - 1
    least, greatest = b"\x80" * num_rest, b"\xbf" * num_rest
    if first == last:
        yield from (((first, first), *rest) for rest in _byte_spans(low[1:], high[1:]))
        return
    if low[1:] != least:
        yield from _byte_spans(low, low[:1] + greatest)
        first += 1
    if high[1:] != greatest:
        yield from _byte_spans(high[:1] + least, high)
        last -= 1
    if first <= last:
        yield ((first, last), *[(0x80, 0xBF)] * num_rest)
