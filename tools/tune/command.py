"""`llmuxctl tune`: trains an adapter on an app's examples, and scores it."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path

from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.extras import missing_extra
from llmuxd.tools.ctl.output import note, print_json
from llmuxd.tools.ctl.turns import utf8
from llmuxd.tools.evaluation.example_file import read_examples
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.evaluation.view import score_name
from llmuxd.tools.tune.plan import USUAL_SYSTEM, Plan
from llmuxd.tools.tune.scoring import Scores, score
from llmuxd.tools.tune.store import adapter_path, find_base
from llmuxd.tools.tune.syllabus import hold_back, usual_epochs

_LEAST_EXAMPLES = 10
_FEW_CASES = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("examples", type=Path, help="JSON Lines or CSV of text and answer")
    parser.add_argument(
        "--model", type=utf8, required=True, metavar="NAME", help="the model that the board will run"
    )
    parser.add_argument(
        "--name", type=utf8, required=True, metavar="ADAPTER", help="what apps will call the adapter"
    )
    answers = parser.add_mutually_exclusive_group()
    answers.add_argument("--schema", metavar="FILE", help="the answers are JSON that fits this schema")
    answers.add_argument("--tools", metavar="FILE", help="the answers are calls of these tools")
    parser.add_argument(
        "--system", type=utf8, metavar="TEXT", help=f"the adapter's system prompt (default: {USUAL_SYSTEM})"
    )
    parser.add_argument(
        "--cases",
        type=Path,
        metavar="FILE",
        help="score on these, rather than hold a tenth of the examples back",
    )
    parser.add_argument(
        "--epochs",
        type=_whole(1, 100),
        metavar="N",
        help="passes over the examples (default: by their number)",
    )
    parser.add_argument(
        "--rank", type=_whole(1, 128), default=8, metavar="N", help="LoRA's, which sets the size (default: 8)"
    )
    parser.add_argument("--seed", type=_whole(0, 2**32), default=0, metavar="N", help="for another draw")
    parser.add_argument("--threads", type=_whole(1, 256), metavar="N", help="(default: one for each core)")


def _whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}")
        return int(text)

    return parse


def run(args: argparse.Namespace) -> int:
    plan = _read_plan(args)
    try:
        from llmuxd.tools.tune.tuning import tune
    except ModuleNotFoundError as error:
        raise missing_extra("tune", error) from None
    _warn_of_gaps(plan)
    seconds = tune(plan)
    note(f"Wrote {plan.adapter}. Scoring it through a daemon.")
    scores = score(plan)
    if args.json:
        print_json(_summary(plan, scores, seconds))
    else:
        _print_scores(plan, scores)
    return Exit.OK


def _read_plan(args: argparse.Namespace) -> Plan:
    task = Task.from_files(args.schema, args.tools)
    examples = read_examples(args.examples, task)
    if (count := len({each.text for each in examples})) < _LEAST_EXAMPLES:
        raise bad_input(
            f"tuning needs {_LEAST_EXAMPLES} different examples or more; {args.examples} has {count}"
        )
    if args.cases:
        cases = read_examples(args.cases, task)
    else:
        examples, cases = hold_back(examples, task, random.Random(args.seed))
    return Plan(
        task=task,
        given_system=args.system,
        examples=examples,
        examples_path=args.examples,
        cases=cases,
        cases_path=args.cases or args.examples,
        base=find_base(args.model),
        adapter=adapter_path(args.name),
        epochs=args.epochs or usual_epochs(len(examples)),
        rank=args.rank,
        seed=args.seed,
        threads=args.threads,
    )


def _warn_of_gaps(plan: Plan) -> None:
    if plan.tools:
        called = {each.answer and each.answer["name"] for each in plan.examples}
        names = (tool["function"]["name"] for tool in plan.tools)
        if unused := [name for name in names if name not in called]:
            note(f"No example calls {', '.join(unused)}, so the adapter will not either.")
        if None not in called:
            note("No example has the answer null, so the adapter will call a tool whatever is said.")
    taught = {each.text for each in plan.examples}
    if seen := sum(case.text in taught for case in plan.cases):
        note(f"{seen} of the cases are among the examples, so the score will be too high.")


def _summary(plan: Plan, scores: Scores, seconds: float) -> dict[str, object]:
    return {
        "adapter": plan.adapter.stem,
        "path": str(plan.adapter),
        "bytes": plan.adapter.stat().st_size,
        "model": plan.base.stem,
        "examples": len(plan.examples),
        "cases": len(plan.cases),
        "epochs": plan.epochs,
        "training_seconds": round(seconds, 1),
        "measure": "slot_f1" if scores.after.is_scored_by_slots else "accuracy",
        "before": scores.before and scores.before.score,
        "after": scores.after.score,
        "wrong_lines": sorted(each.case.line for each in scores.after.wrong),
    }


def _print_scores(plan: Plan, scores: Scores) -> None:
    def shown(value: float) -> str:
        return f"{value:.2f}" if scores.after.is_scored_by_slots else f"{value:.0%}"

    size = plan.adapter.stat().st_size / MIB
    print(f"{plan.adapter.stem}: {size:.1f} MiB, for {plan.base.stem}")
    print(f"On {len(plan.cases)} cases, {score_name(scores.after)}:")
    print(f"  before  {shown(scores.before.score) if scores.before else f'none: {scores.obstacle}'}")
    print(f"  after   {shown(scores.after.score)}")
    if lines := sorted(each.case.line for each in scores.after.wrong):
        shown_lines = ", ".join(map(str, lines[:20])) + ", ..." * (len(lines) > 20)
        print(f"Still wrong in {plan.cases_path}: line{'s' * (len(lines) > 1)} {shown_lines}")
    if len(plan.cases) < _FEW_CASES:
        note("So few cases give only a rough score. `llmuxctl eval` measures on a file of others.")
