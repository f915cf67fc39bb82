"""python -m llmuxd.tools.accuracy [--model FILE]: prints a Markdown table of right answers."""

import argparse
import sys

from llmuxd.tools.accuracy.commands import COMMANDS, SCHEMA
from llmuxd.tools.accuracy.compare import Run, compare
from llmuxd.tools.bench.process import BenchError


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m llmuxd.tools.accuracy", description=__doc__)
    parser.add_argument("--model", help="a GGUF file (default: the daemon's)")
    parser.add_argument("--threads", type=int, help="for the daemon (default: its own choice)")
    parser.add_argument("--commands", type=int, default=len(COMMANDS), help="use only the first so many")
    options = vars(parser.parse_args(arguments))
    commands = list(COMMANDS)[: options.pop("commands")]
    print(f"| layout | decoding | right, of {len(commands)} | fields right, of ", end="")
    print(f"{len(commands) * len(SCHEMA['properties'])} | against plain |\n|---|---|---|---|---|")
    plain: dict[str, Run] = {}
    try:
        for run in compare({key: value for key, value in options.items() if value is not None}, commands):
            change = _change(plain[run.layout], run) if run.jump_forward else ""
            plain.setdefault(run.layout, run)
            decoding = "jump-forward" if run.jump_forward else "plain"
            print(f"| {run.layout} | {decoding} | {len(run.right())} | {run.num_right_fields()} | {change} |")
    except BenchError as error:
        sys.exit(str(error))


def _change(before: Run, after: Run) -> str:
    num_changed = sum(answer != before.answers[command] for command, answer in after.answers.items())
    gained, lost = after.right() - before.right(), before.right() - after.right()
    return f"{num_changed} answers differ: {len(gained)} gained, {len(lost)} lost"


if __name__ == "__main__":
    main()
