"""Turns a reply's bytes into the text that its reader may see."""

import codecs
from collections.abc import Sequence


class ReplyText:
    """Holds back a split character, and text that may be the start of a stop string or a tool call."""

    def __init__(self, stops: Sequence[str], call_tag: str | None = None, has_prose: bool = True) -> None:
        """Without `has_prose` a reply is calls or JSON, so a tag counts only at its start."""
        self._has_prose = has_prose
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._call_tag = call_tag
        self._markers = [*stops, call_tag] if call_tag else list(stops)
        self._held = ""
        self.stopped = False
        self.calls = ""  # everything from the first call tag on

    def feed(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        if self.calls:
            self.calls += text
            return ""
        text = self._held + text
        if not self._has_prose and text[:1] not in "<":
            self._markers = []
        if not self._markers:
            return text
        found = [
            (index + len(marker), index, marker)
            for marker in self._markers
            if (index := text.find(marker)) >= 0
        ]
        if found:
            _, index, marker = min(found)
            self._held = ""
            if marker == self._call_tag:
                self.calls = text[index:]
            else:
                self.stopped = True
            return text[:index]
        cut = min(_possible_start(text, marker) for marker in self._markers)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back and turned out to be text. An unfinished character is left out."""
        held, self._held = self._held, ""
        return held


def _possible_start(text: str, marker: str) -> int:
    index = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while index >= 0 and not marker.startswith(text[index:]):
        index = text.find(marker[0], index + 1)
    return len(text) if index < 0 else index
