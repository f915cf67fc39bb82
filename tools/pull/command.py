"""`llmuxctl pull`: fetches a model and makes it the one that the daemon uses by default."""

import argparse
import json
import shlex
import sys
from importlib.metadata import requires
from pathlib import Path

from llmuxd.board.memory import default_budget
from llmuxd.daemon.config import parse_size
from llmuxd.daemon.model_store import set_default_model
from llmuxd.tools.pull.catalog import RECIPES, PullError, best_fitting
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
        type=parse_size,
        metavar="SIZE",
        help="the daemon's budget, such as 320M (default: as llmuxd)",
    )
    parser.add_argument("--no-default", action="store_true", help="leave the daemon's default model as it is")


def run(args: argparse.Namespace) -> int:
    try:
        model = _pull(args)
        if not args.no_default:
            set_default_model(model)
    except ModuleNotFoundError as error:
        print(
            f"llmuxctl pull needs {error.name}. Install the `pull` extra:\n  {_install_command()}",
            file=sys.stderr,
        )
        return 1
    except (PullError, OSError) as error:
        print(f"llmuxctl pull: {error}", file=sys.stderr)
        return 1
    print(json.dumps({"path": str(model), "bytes": model.stat().st_size}) if args.json else model)
    return 0


def _pull(args: argparse.Namespace) -> Path:
    if args.model is None:
        return pull_recipe(best_fitting(default_budget() if args.memory is None else args.memory))
    if args.file is not None:
        return pull_gguf(args.model, args.file)
    if recipe := RECIPES.get(args.model.lower()):
        return pull_recipe(recipe)
    raise PullError(f"unknown model {args.model!r}: give {', '.join(RECIPES)}, or OWNER/REPOSITORY FILE.gguf")


def _install_command() -> str:
    """Names the packages, not llmuxd[pull], so that it is right wherever llmuxd was installed from."""
    packages = [line.partition(";")[0].strip() for line in requires("llmuxd") or [] if '"pull"' in line]
    return shlex.join([sys.executable, "-m", "pip", "install", *packages])
