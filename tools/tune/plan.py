"""What one run of `tune` is to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from llmuxd.daemon.decoding.structured.tool_calls import normalise_tools
from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.task import Task

# Without any, many templates put in a long one of their own.
USUAL_SYSTEM = "Answer."


@dataclass(frozen=True)
class Plan:
    task: Task
    given_system: str | None
    examples: list[Example]  # to learn from
    examples_path: Path
    cases: list[Example]  # to score on
    cases_path: Path
    base: Path
    adapter: Path
    epochs: int
    rank: int
    seed: int
    threads: int | None

    @property
    def system(self) -> str:
        return USUAL_SYSTEM if self.given_system is None else self.given_system

    @property
    def tools(self) -> list[dict[str, Any]] | None:
        return None if self.task.tools is None else normalise_tools(self.task.tools)
