"""Measures how a daemon of its own gives memory back and swaps models, beside llama-server if asked."""

import argparse
import sys
from pathlib import Path

from llmuxd.tools.bench import sleeping, two_models
from llmuxd.tools.bench.command import add_rig_arguments, describe_setup, model_file, open_rig, print_results
from llmuxd.tools.bench.peers import with_sleep
from llmuxd.tools.bench.process import BenchError, Skipped
from llmuxd.tools.bench.results import Results
from llmuxd.tools.bench.rig import Rig
from llmuxd.tools.bench.suite import Suite

_ONE_MODEL = ("sleep", "idle")
_TWO_MODELS = {"swap": two_models.taking_turns, "loops": two_models.closed_loops}
_WORKLOADS = (*_ONE_MODEL, *_TWO_MODELS)


def _run(name: str, suite: Suite, rig: Rig, other: Path | None) -> None:
    group = "idle and asleep" if name in _ONE_MODEL else "two models"
    with suite.workload(group, name):
        if name == "sleep":
            rows = sleeping.own_targets(suite.compare(name, sleeping.SLEEP_RACE, with_sleep))
        elif name == "idle":
            rows = sleeping.after_idleness(rig)
        elif other is None or other.stem == rig.model.stem:
            raise Skipped("it needs a second model, given with --other")
        else:
            rows = _TWO_MODELS[name](rig, other)
        suite.add_rows(group, rows)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m llmuxd.tools.bench.sharing", description=__doc__)
    add_rig_arguments(parser)
    parser.add_argument("--other", type=model_file, metavar="FILE", help="a second model")
    parser.add_argument("--only", nargs="+", choices=_WORKLOADS, default=_WORKLOADS)
    args = parser.parse_args(argv)
    args.model = args.model and args.model.resolve()  # a link's name is not the model's
    try:
        with open_rig(args) as rig:
            results = Results(describe_setup(rig))
            suite = Suite(rig, results, args.peer, None)
            for name in args.only:
                _run(name, suite, rig, args.other)
    except BenchError as error:
        print(f"{parser.prog}: {error}", file=sys.stderr)
        return 1
    return print_results(results, args.output)


if __name__ == "__main__":
    sys.exit(main())
