"""The commands that the serial console and llmuxctl share: one wire method and one report each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llmuxd.daemon.observe.console import views
from llmuxd.protocol.errors import Code, LlmuxdError

MAX_ID_DIGITS = 16  # ids are below 2**53


class Command(NamedTuple):
    summary: str
    method: str
    report: Callable[[Any], list[str]]
    section: str | None = None  # the part of the method's result that the command is about
    controls: bool = False  # it takes a session id and changes that session

    def select(self, result: dict[str, Any]) -> Any:
        return result[self.section] if self.section else result


COMMANDS = {
    "status": Command("health, load and memory at a glance", "status", views.status_report),
    "sessions": Command("the open sessions", "session.list", views.sessions_report, "sessions"),
    "kv": Command("the KV pool and its disk tier", "status", views.kv_report, "kv"),
    "mem": Command("memory in use, and the plan", "status", views.memory_report, "memory"),
    "board": Command("SoC, cores, memory and heat", "status", views.board_report, "board"),
    "latency": Command("percentiles of recent turns", "status", views.latency_report, "latency"),
    "errors": Command("recent errors and events", "diagnostics", views.events_report, "events"),
    "oom": Command("the pool at each refusal for memory", "diagnostics", views.snapshots_report, "snapshots"),
    "abort": Command(
        "stop a session's running and waiting turns",
        "session.abort",
        lambda result: [f"turns aborted: {result['aborted']}"],
        controls=True,
    ),
    "close": Command(
        "end a session and erase its history", "session.close", lambda _: ["closed"], controls=True
    ),
}


def session_id(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) <= MAX_ID_DIGITS):
        raise LlmuxdError(
            Code.INVALID_REQUEST, "a session is given by its id, a number that 'sessions' lists"
        )
    return int(word)
