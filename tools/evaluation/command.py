"""llmuxctl eval."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.ctl.exit_codes import BELOW_MINIMUM, Exit, bad_input
from llmuxd.tools.ctl.output import note, print_json, progress_line
from llmuxd.tools.ctl.turns import (
    add_model_arguments,
    add_scheduling_arguments,
    count,
    greet,
    scheduling,
    utf8,
    warn_of_hold,
)
from llmuxd.tools.evaluation.answerers import has_own_tools
from llmuxd.tools.evaluation.evaluate import evaluate
from llmuxd.tools.evaluation.example_file import Example, plain, read_examples, with_one_spelling
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.evaluation.view import as_json, as_lines, score_name

_MODEL_OPTIONS = (
    *("model", "adapter", "system", "schema", "tools"),
    *("examples", "free_text", "hide_schema", "max_tokens"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("cases", type=Path, nargs="+", metavar="CASES", help="JSON Lines or CSV of text and answer")
    add("--collection", type=utf8, metavar="NAME", help="classify with this collection, and no chat model")
    add("--threshold", type=float, metavar="SCORE", help="in place of the collection's own")
    add_model_arguments(parser)
    shape = parser.add_mutually_exclusive_group().add_argument
    shape("--schema", type=Path, metavar="FILE", help="the answers fit this JSON Schema")
    shape("--tools", type=Path, metavar="FILE", help="the answers are calls of these tools")
    shape("--free-text", action="store_true", help="the model writes its answer, and is given no labels")
    add("--hide-schema", action="store_true", help="constrain the reply, but keep the schema from the prompt")
    add("--examples", type=Path, metavar="FILE", help="pin these examples in the model's prompt")
    add("--max-examples", type=count, metavar="N", help="pin only the first N")
    add("--max-tokens", type=count, metavar="N", help="the longest reply (default: 256)")
    add("--min", type=_share, metavar="SCORE", help="exit with 1 if the score is below this: 0.9 or 90%%")
    add("--all", action="store_true", help="list every wrong case and confusion")
    add_scheduling_arguments(parser, priority="normal")


def run(args: argparse.Namespace) -> int:
    _refuse_conflicts(args)
    task = Task.from_files(args.schema, args.tools) if args.collection is None else Task(labels_calls=True)
    with Client(args.socket) as client:
        greet(client, args)
        warn_of_hold(client)
        if args.adapter is not None and task.wants_text and has_own_tools(client, args.model, args.adapter):
            task = Task(uses_adapter_tools=True)
        located = [(path, case) for path in args.cases for case in read_examples(path, task)]
        files, cases = [path for path, _ in located], [case for _, case in located]
        examples = read_examples(args.examples, task)[: args.max_examples] if args.examples else []
        options: dict[str, Any] = scheduling(args)
        options |= {"threshold": args.threshold} if args.collection else {"max_tokens": args.max_tokens}
        with progress_line("cases") as show_progress:
            report = evaluate(
                client,
                with_one_spelling(cases) if task.wants_text else cases,
                task,
                model=args.model,
                adapter=args.adapter,
                collection=args.collection,
                system=args.system,
                examples=examples,
                labels=() if args.free_text else None,
                show_schema=not args.hide_schema,
                on_progress=show_progress,
                **options,
            )
        # Afterwards, so that the first case's time still includes loading the model.
        _warn_of_overlap(client, args, cases, examples)
    if args.json:
        print_json(as_json(report, files))
    else:
        print("\n".join(as_lines(report, files, args.all)), flush=True)
    if args.min is not None and report.score < args.min:
        message = f"{score_name(report)} is {report.score:.4f}, below the minimum of {args.min:g}"
        raise LlmuxdError(BELOW_MINIMUM, message, score=report.score, minimum=args.min)
    return Exit.OK


def _warn_of_overlap(
    client: Client, args: argparse.Namespace, cases: list[Example], examples: list[Example]
) -> None:
    known = {plain(each.text) for each in examples}
    for case in cases if args.collection is not None else ():
        # No method lists the items, but one with this text would be the nearest. A failure costs no report.
        with contextlib.suppress(LlmuxdError):
            hits = client.collection(args.collection).search(case.text, 1, **scheduling(args))
            known.update(plain(hit.text) for hit in hits)
    if seen := sum(plain(case.text) in known for case in cases):
        source = "examples" if args.collection is None else "collection's items"
        note(f"{seen} of the cases are among the {source}, so the score will be too high.")


def _refuse_conflicts(args: argparse.Namespace) -> None:
    for name in _MODEL_OPTIONS if args.collection is not None else ():
        if getattr(args, name) not in (None, False):
            raise bad_input(f"a collection answers by itself, so --{name.replace('_', '-')} has no meaning")
    needs = {"threshold": "collection", "hide_schema": "schema", "max_examples": "examples"}
    for name, needed in needs.items():
        value = getattr(args, name)
        if value is not None and value is not False and getattr(args, needed) is None:
            raise bad_input(f"--{name.replace('_', '-')} needs --{needed}")


def _share(word: str) -> float:
    try:
        share = float(word[:-1]) / 100 if word.endswith("%") else float(word)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise argparse.ArgumentTypeError("give a score from 0 to 1, or a percentage such as 90%")
    return round(share, 12)
