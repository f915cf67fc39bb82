"""Models and sleep, as lines for a person. A model's name is a file's, so it may hold anything."""

from collections.abc import Callable

from llmuxd.daemon.observe.console.formatting import clipped, millis, size, table
from llmuxd.daemon.storage.model_store import SHORT_NAMES
from llmuxd.protocol.status import ModelInfo, ModelStatus, Sleep

NAME_COLUMNS = 30
_BRIEF_NAME_COLUMNS = 12
_SLEEP_CAUSES = {"asked": "as asked", "idle": "since it was idle", "memory": "for lack of memory"}
_FIGURES: dict[str, Callable[[ModelStatus], object]] = {
    "LEASED": lambda model: size(model["leased_bytes"]),
    "WINDOW": lambda model: model["context"] or "-",
    "POOL": lambda model: model["pool_tokens"],
    "RUNNING": lambda model: model["running"],
    "WAITING": lambda model: model["waiting"],
    "LOADS": lambda model: model["loads"],
    "LAST LOAD": lambda model: millis(model["load_ms"]) if model["loads"] else "-",
}
WORK_FIGURES = ("LEASED", "WINDOW", "RUNNING", "WAITING")


def brief_name(name: str) -> str:
    short_name = next((short for short, stem in SHORT_NAMES.items() if stem == name), name)
    return clipped(short_name, _BRIEF_NAME_COLUMNS)


def sleep_summary(sleep: Sleep) -> str:
    state = "asleep" if sleep["asleep"] else "awake"
    if sleep["held"]:
        return f"{state}, held: turns wait for wake"
    return f"{state}, {_SLEEP_CAUSES.get(cause, cause)}" if (cause := sleep["cause"]) else state


def sleep_row(sleep: Sleep) -> tuple[str, str]:
    return "sleep", f"{sleep_summary(sleep)}; sleeps {sleep['sleeps']}, wakes {sleep['wakes']}"


def model_table(models: list[ModelStatus], *figures: str) -> list[str]:
    rows = [
        (clipped(model["name"], NAME_COLUMNS), model["state"], *(_FIGURES[name](model) for name in figures))
        for model in models
    ]
    return table([("MODEL", "STATE", *figures), *rows], "<<" + ">" * len(figures))


def models_report(models: list[ModelInfo]) -> list[str]:
    # The name is whole, so that it can be copied, and last, where it cannot disturb the other columns.
    rows = [
        (
            model["kind"],
            "unreadable"
            if not model["readable"]
            else "unusable"
            if model["problem"]
            else size(model["bytes"]),
            "yes" if model["loaded"] else "no",
            "yes" if model["default"] else "no",
            ",".join(model["aliases"]) or "-",
            model["name"],
        )
        for model in models
    ]
    return table([("KIND", "SIZE", "LOADED", "DEFAULT", "ALIAS", "NAME"), *rows], "<><<<<")
