"""Shows what a schema does to answers: slot F1 without it, with it, and from llama-server with it."""

import argparse
import contextlib
import importlib
import sys
import tempfile
from pathlib import Path

from llmuxd.daemon.config import byte_size
from llmuxd.tools.accuracy.compare import answers_from, slot_f1
from llmuxd.tools.accuracy.tasks import Task, built_in_tasks, task_from_files
from llmuxd.tools.bench.contender import Contender
from llmuxd.tools.bench.peers import SETTINGS, LlamaServer
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.rig import Rig

_HEADINGS = ["task", "requests", "unconstrained", "constrained", "valid answers kept"]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m llmuxd.tools.accuracy", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, help="a GGUF file")
    add("--memory", type=byte_size, default="400M")
    add("--threads", type=int, default=1)
    add("--peer", type=Path, help="llama-server")
    add(
        "--task",
        type=Path,
        nargs=3,
        action="append",
        default=[],
        metavar=("SCHEMA", "CASES", "EXAMPLES"),
        help="one more task; cases and examples are JSON Lines of text and answer",
    )
    add("--examples", type=int, default=8, help="how many of such a task's examples the model is shown")
    add("--only", help="the tasks to run, by name, with commas between")
    add("--requests", type=int, help="use only the first so many of each task")
    return parser


def main(arguments: list[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        tasks = built_in_tasks() + [task_from_files(files, options.examples) for files in options.task]
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"cannot read a task: {error!r}")
    headings = _HEADINGS + ["llama-server"] * bool(options.peer)
    print("| " + " | ".join(headings) + " |\n" + "|---" * len(headings) + "|")
    try:
        with contextlib.ExitStack() as stack:
            work = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            rig = Rig(options.model, options.memory, options.threads, repeat=1, quick=False, work=work)
            daemon, peer = stack.enter_context(rig.daemon()), None
            if options.peer:
                peer = LlamaServer(options.peer, rig, SETTINGS[0])
                peer.start()
                stack.callback(peer.stop)
            for task in tasks:
                if not options.only or task.name in options.only.split(","):
                    cells = _row(task._replace(cases=task.cases[: options.requests]), daemon, peer)
                    print("| " + " | ".join(cells) + " |", flush=True)
    except BenchError as error:
        sys.exit(str(error))


def _row(task: Task, daemon: Contender, peer: Contender | None) -> list[str]:
    free, constrained = (answers_from(daemon, task, has_schema) for has_schema in (False, True))
    is_valid = importlib.import_module("jsonschema").Draft202012Validator(task.schema).is_valid
    kept = [before == after for before, after in zip(free, constrained, strict=True) if is_valid(before)]
    scores = [f"{100 * slot_f1(task, answers):.1f}" for answers in (free, constrained)]
    peers = [f"{100 * slot_f1(task, answers_from(peer, task, True)):.1f}"] if peer else []
    return [task.name, str(len(task.cases)), *scores, f"{sum(kept)} of {len(kept)}", *peers]


if __name__ == "__main__":
    main()
