"""What one of doctor's checks concludes."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    result: Literal["ok", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None
