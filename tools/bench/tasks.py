"""Measures the time and memory of classifying, embedding, searching and tuned calls on an app's examples."""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from llmuxd.daemon.storage.model_store import models_directory
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench import embedding, tuned
from llmuxd.tools.bench.command import add_rig_arguments, describe_setup, model_file, open_rig, print_results
from llmuxd.tools.bench.process import BenchError, Skipped
from llmuxd.tools.bench.results import Results, Row
from llmuxd.tools.bench.rig import Rig
from llmuxd.tools.bench.suite import Suite
from llmuxd.tools.evaluation.example_file import read_examples
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.pull.catalog import RECIPES

# Each takes the rig, and then what these options give.
_WORKLOADS: dict[str, tuple[Callable[..., Iterator[Row]], str]] = {
    "classify": (embedding.classify, "embedder labels label_cases"),
    "embed": (embedding.embed, "embedder peer label_cases"),
    "small-board": (embedding.small_board, "embedder labels label_cases"),
    "search": (embedding.search, "embedder label_cases"),
    "tuned": (tuned.against_prompting, "base adapter peer schema slots slot_cases"),
    "tuned-memory": (tuned.small_budget, "small_base adapter schema slot_cases"),
}
_PULLED = {"model": "granite", "embedder": "minilm", "base": "smollm2", "small_base": "smollm2-q4"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m llmuxd.tools.bench.tasks", description=__doc__)
    add_rig_arguments(parser, model_help="the chat model to compare with (default: granite)")
    add = parser.add_argument
    add("--labels", type=Path, metavar="FILE", help="examples with labels, for a collection")
    add("--label-cases", type=Path, metavar="FILE", help="others, to classify, embed and search for")
    add("--schema", type=Path, metavar="FILE")
    add("--slots", type=Path, metavar="FILE", help="examples under that schema, for llama-server's prompt")
    add("--slot-cases", type=Path, metavar="FILE", help="others, to time")
    add("--adapter", type=model_file, metavar="FILE", help="tuned on --slots")
    add("--embedder", type=model_file, metavar="FILE", help="default: minilm")
    add("--base", type=model_file, metavar="FILE", help="the adapter's model (default: smollm2)")
    add("--small-base", type=model_file, metavar="FILE", help="the same at 4 bits (default: smollm2-q4)")
    add("--only", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    return parser


def _read_inputs(args: argparse.Namespace) -> None:
    """Replaces each data file with its content, and fills in the models that have been pulled."""
    slots = Task.from_files(args.schema)
    args.schema = slots.schema
    for option, task in {
        "labels": Task(),
        "label_cases": Task(),
        "slots": slots,
        "slot_cases": slots,
    }.items():
        if path := getattr(args, option):
            setattr(args, option, read_examples(path, task))
    for option, name in _PULLED.items():
        pulled = models_directory() / RECIPES[name].file_name
        if getattr(args, option) is None and pulled.is_file():
            setattr(args, option, pulled)


def _rows(name: str, rig: Rig, args: argparse.Namespace) -> Iterator[Row]:
    workload, options = _WORKLOADS[name]
    given = {option: getattr(args, option) for option in options.split()}
    if missing := [f"--{option.replace('_', '-')}" for option, value in given.items() if value is None]:
        raise Skipped(f"it needs {', '.join(missing)}")
    return workload(rig, *given.values())


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        _read_inputs(args)
        with open_rig(args) as rig:
            results = Results(describe_setup(rig))
            suite = Suite(rig, results, args.peer, None)
            for name in args.only:
                with suite.workload("tasks", name):
                    suite.add_rows("tasks", _rows(name, rig, args))
    except (BenchError, LlmuxdError) as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    return print_results(results, args.output)


if __name__ == "__main__":
    sys.exit(main())
