"""Splits text or Markdown into passages of so many tokens. No I/O."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

# A tokenizer may make one token of any run of unknown characters, so tokens alone bound nothing.
_MAX_CHARS_PER_TOKEN = 8
_FENCE = re.compile(r" {0,3}(`{3,}(?=[^`]*$)|~{3,})")
_HEADING = re.compile(r" {0,3}(#{1,6})[ \t]+(\S.*)")
_UNDERLINE = re.compile(r" {0,3}(={3,}|-{3,})\s*")
# Where a passage may end, the best first. Chinese and Japanese put no space after their marks.
_BREAKS = tuple(
    map(
        re.compile,
        (
            r"\n[ \t]*\n",
            r"\n(?=[ \t]*(?:[-*+|] |\d+[.)] ))",
            r"""(?<!\b\d)[.!?][)"'”’]*\s|[。！？][”’」』）]*|[।؟]""",
            r"\n",
            r"[,;:]\s|[，；：、]",
            r"\s",
        ),
    )
)


class _Section(NamedTuple):
    headings: list[str]  # the outermost first
    body: str


def passages(document: str, max_tokens: int, count_tokens: Callable[[str], int]) -> Iterator[str]:
    """Each begins with the headings that it lies under, so that it makes sense alone."""
    for headings, body in _sections(document):
        title = _title(headings, max_tokens // 3, count_tokens)
        if headings and not title:
            body = f"{headings[-1]}\n{body}"
        yield from _pieces(title, body.strip(), max_tokens, count_tokens)


def _sections(document: str) -> Iterator[_Section]:
    headings: dict[int, str] = {}
    lines: list[str] = []
    fence = ""
    for line in document.split("\n"):
        level, heading = 0, ""
        if mark := _FENCE.match(line):
            fence = "" if fence and mark[1].startswith(fence) else fence or mark[1]
        elif fence:
            pass
        elif marked := _HEADING.fullmatch(line):
            level, heading = len(marked[1]), marked[2].strip()
        elif _UNDERLINE.fullmatch(line) and lines and lines[-1].strip() and not "".join(lines[-2:-1]).strip():
            level, heading = 1 if "=" in line else 2, lines.pop().strip()
        if not level:
            lines.append(line)
            continue
        # A heading with nothing under it is still part of the document, unless a lower one carries it on.
        if any(map(str.strip, lines)) or level <= max(headings, default=0):
            yield _Section(list(headings.values()), "\n".join(lines))
        headings = {outer: text for outer, text in headings.items() if outer < level} | {level: heading}
        lines = []
    yield _Section(list(headings.values()), "\n".join(lines))


def _title(headings: list[str], max_tokens: int, count_tokens: Callable[[str], int]) -> str:
    """As many of the innermost headings as fit."""
    titles = (" > ".join(headings[first:]) + "\n" for first in range(len(headings)))
    short = (title for title in titles if len(title) <= max_tokens * _MAX_CHARS_PER_TOKEN)
    return next((title for title in short if count_tokens(title) <= max_tokens), "")


def _pieces(title: str, body: str, max_tokens: int, count_tokens: Callable[[str], int]) -> Iterator[str]:
    if title and not body:
        yield title.strip()
    start = 0
    while start < len(body):
        num_chars = max_tokens * _MAX_CHARS_PER_TOKEN
        while True:
            end = _end_within(body, start, num_chars)
            piece = body[start:end].strip()
            if not piece or end - start == 1 or (num_tokens := count_tokens(title + piece)) <= max_tokens:
                break
            num_chars = max((end - start) * max_tokens // num_tokens, 1)
        if piece:
            yield title + piece
        start = end


def _end_within(text: str, start: int, num_chars: int) -> int:
    """At the best kind of break that leaves the passage at least a third full."""
    if (end := start + num_chars) >= len(text):
        return len(text)
    for pattern in _BREAKS:
        if ends := [found.end() for found in pattern.finditer(text, start + num_chars // 3, end)]:
            return ends[-1]
    return end
