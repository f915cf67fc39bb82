"""`llmuxctl pull`: fetches a model and makes it the one that the daemon uses by default."""

import argparse
import json
from pathlib import Path

from llmuxd.board.memory import default_budget
from llmuxd.daemon.config import byte_size
from llmuxd.daemon.storage.model_store import set_default_model
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.extras import missing_extra
from llmuxd.tools.pull.catalog import RECIPES, best_fitting
from llmuxd.tools.pull.fetch import pull_gguf, pull_recipe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        help=f"{', '.join(RECIPES)}, or a Hugging Face repository (default: the best that fits the memory)",
    )
    parser.add_argument("file", nargs="?", help="the GGUF file to take from that repository")
    parser.add_argument(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="the daemon's budget, such as 320M (default: as llmuxd)",
    )
    parser.add_argument("--no-default", action="store_true", help="leave the daemon's default model as it is")


def run(args: argparse.Namespace) -> int:
    try:
        model = _pull(args)
    except ModuleNotFoundError as error:
        raise missing_extra("pull", error) from None
    if not args.no_default:
        set_default_model(model)
    print(json.dumps({"path": str(model), "bytes": model.stat().st_size}) if args.json else model)
    return Exit.OK


def _pull(args: argparse.Namespace) -> Path:
    if args.model is None:
        return pull_recipe(best_fitting(default_budget() if args.memory is None else args.memory))
    if args.file is not None:
        return pull_gguf(args.model, args.file)
    if recipe := RECIPES.get(args.model.lower()):
        return pull_recipe(recipe)
    raise bad_input(f"unknown model {args.model!r}: give {', '.join(RECIPES)}, or OWNER/REPOSITORY FILE.gguf")
