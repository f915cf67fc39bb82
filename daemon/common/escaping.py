"""Other people's text, made harmless for terminals and logs."""

import json
import re

# C0 and C1 controls (but tab and newline), line separators, the overrides that reorder what is shown,
# and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Spells out every character that a terminal would obey. Safe on a stream cut at any point."""
    # JSON's spelling, so that a JSON reply stays valid.
    return _UNSAFE.sub(lambda match: json.dumps(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", r"\n").replace("\t", r"\t")


def as_ascii(text: str) -> str:
    """One line in which each character takes one column, on any terminal."""
    return one_line(text).encode("ascii", "backslashreplace").decode()
