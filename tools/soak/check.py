"""One line of the verdict."""

from collections.abc import Sequence
from typing import NamedTuple


class Check(NamedTuple):
    name: str
    passed: bool | None  # None if the run could not tell
    figures: str

    def __str__(self) -> str:
        mark = {True: "ok", False: "FAILED", None: "n/a"}[self.passed]
        return f"{mark:7}{self.name}: {self.figures}"


def judge_logs(logs: list[str], disk_errors: int = 0, killed_logs: Sequence[str] = ()) -> Check:
    """Each is what a daemon left when it was stopped, or killed."""
    tracebacks = sum(
        log.count(" at\nllmuxd:   File ") + log.count("Traceback") for log in (*logs, *killed_logs)
    )
    stopped = all(log.rstrip().endswith("stopped") for log in logs)
    return Check(
        "no crash or internal error",
        stopped and not tracebacks and not disk_errors,
        f"{tracebacks} tracebacks, {disk_errors} disk errors, {'' if stopped else 'no '}clean stop",
    )
