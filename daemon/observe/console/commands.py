"""The commands that the serial console and llmuxctl share: one wire method and one report each."""

from collections.abc import Callable
from typing import Any, NamedTuple

from llmuxd.daemon.observe.console import views
from llmuxd.daemon.observe.console.formatting import size
from llmuxd.daemon.observe.console.model_views import models_report
from llmuxd.protocol.errors import Code, LlmuxdError

MAX_ID_DIGITS = 16  # ids are below 2**53


class Command(NamedTuple):
    summary: str
    method: str
    view: Callable[..., list[str]]
    sections: tuple[str, ...] = ()  # the parts of the method's result that the view takes, if not the whole
    controls: bool = False  # it changes something
    takes_session: bool = False

    def select(self, result: dict[str, Any]) -> dict[str, Any]:
        return {name: result[name] for name in self.sections} or result

    def report(self, result: dict[str, Any]) -> list[str]:
        return self.view(*self.select(result).values()) if self.sections else self.view(result)


COMMANDS = {
    "status": Command("health, load and memory at a glance", "status", views.status_report),
    "models": Command("the models that can be asked for", "models", models_report, ("models",)),
    "sessions": Command("the open sessions", "session.list", views.sessions_report, ("sessions",)),
    "kv": Command("the KV pool and its disk tier", "status", views.kv_report, ("kv", "models")),
    "mem": Command(
        "memory in use, and the plan", "status", views.memory_report, ("memory", "models", "sleep")
    ),
    "board": Command("SoC, cores, memory and heat", "status", views.board_report, ("board",)),
    "latency": Command("percentiles of recent turns", "status", views.latency_report, ("latency",)),
    "errors": Command("recent errors and events", "diagnostics", views.events_report, ("events",)),
    "oom": Command(
        "the pool at each refusal for memory", "diagnostics", views.snapshots_report, ("snapshots",)
    ),
    "abort": Command(
        "stop a session's running and waiting turns",
        "session.abort",
        lambda result: [f"turns aborted: {result['aborted']}"],
        controls=True,
        takes_session=True,
    ),
    "close": Command(
        "end a session and erase its history",
        "session.close",
        lambda _: ["closed"],
        controls=True,
        takes_session=True,
    ),
    "sleep": Command(
        "give the models' memory back; sessions go on",
        "sleep",
        lambda result: [f"asleep; {size(result['resident_bytes'])} resident"],
        controls=True,
    ),
    "wake": Command("end a hold, and load ahead of need", "wake", lambda _: ["awake"], controls=True),
}


def session_id(word: str) -> int:
    if not (word.isascii() and word.isdigit() and len(word) <= MAX_ID_DIGITS):
        raise LlmuxdError(
            Code.INVALID_REQUEST, "a session is given by its id, a number that 'sessions' lists"
        )
    return int(word)
