"""`llmuxctl pull`: fetches or converts a model, and makes a chat model the daemon's default."""

import argparse
import json
import re
import sys
from pathlib import Path

from llmuxd.board.memory import default_budget
from llmuxd.daemon.config import byte_size
from llmuxd.daemon.storage.model_file import read_header
from llmuxd.daemon.storage.model_store import default_model, set_default_model
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.extras import missing_extra
from llmuxd.tools.pull.catalog import RECIPES, Recipe, best_fitting
from llmuxd.tools.pull.fetch import REPOSITORY, pull_gguf, pull_recipe
from llmuxd.tools.pull.sizing import QUANTISATIONS

_FOR_ENGLISH = (
    "is for English only: it may answer other languages in English. "
    "It also misspells rare words and names, so it is best under a schema that fixes the keys"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = (f"{name} (English only)" if recipe.is_for_english else name for name, recipe in RECIPES.items())
    parser.add_argument(
        "model",
        nargs="?",
        help=f"{', '.join(names)}; or a folder or Hugging Face OWNER/REPOSITORY to convert, "
        "of Llama, Granite, sentence-transformers' BERT or a PEFT LoRA adapter "
        "(default: the best chat model that fits the memory, but never an English-only cut)",
    )
    parser.add_argument("file", nargs="?", help="a GGUF file to take from that repository as it is")
    parser.add_argument(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="the daemon's budget, such as 320M, which chooses the model or a folder's quantisation",
    )
    parser.add_argument("--name", help="what clients call a converted model (default: as its folder)")
    parser.add_argument(
        "--quantisation",
        "--quantization",
        type=str.upper,
        choices=QUANTISATIONS,
        metavar="TYPE",
        help=f"of a converted model: {', '.join(QUANTISATIONS)} "
        "(default: Q8_0 if that fits a 512 MB board, else Q5_K_M)",
    )
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="what an adapter was trained on: a folder, a repository or one of the names above "
        "(default: as the adapter says)",
    )
    parser.add_argument("--no-default", action="store_true", help="leave the daemon's default model as it is")


def run(args: argparse.Namespace) -> int:
    try:
        model = _pull(args)
    except ModuleNotFoundError as error:
        raise missing_extra("pull", error) from None
    if not args.no_default and _suits_as_default(model):
        set_default_model(model)
    print(json.dumps({"path": str(model), "bytes": model.stat().st_size}) if args.json else model)
    return Exit.OK


def _suits_as_default(model: Path) -> bool:
    """Apps that chat must not lose their model to one that only embeds. An adapter cannot run alone."""
    kind = read_header(model).kind
    return kind == "chat" or (kind == "embedding" and default_model() is None)


def _pull(args: argparse.Namespace) -> Path:
    if args.model is not None and args.file is None and args.model.lower() not in RECIPES:
        return _convert(args)
    if (args.name, args.quantisation, args.base) != (None, None, None):
        raise bad_input(
            "--base, --name and --quantisation are for converting a folder or a repository of safetensors"
        )
    if args.file is not None:
        return pull_gguf(args.model, args.file)
    recipe = _choose(args.memory) if args.model is None else RECIPES[args.model.lower()]
    if recipe.is_for_english:
        _say(f"{recipe.name} {_FOR_ENGLISH}.")
    if args.model is not None and Path(args.model, "config.json").exists():
        _say(f"Pulling the published {recipe.name}. For the folder of that name, give ./{args.model}")
    return pull_recipe(recipe)


def _choose(budget_bytes: int | None) -> Recipe:
    budget_bytes = default_budget() if budget_bytes is None else budget_bytes
    recipe = best_fitting(budget_bytes)
    if (better := best_fitting(budget_bytes, english_will_do=True)) != recipe:
        _say(f"Choosing {recipe.name}. If English is enough, `llmuxctl pull {better.name}` fits too.")
    return recipe


def _convert(args: argparse.Namespace) -> Path:
    path = Path(args.model)
    is_folder = bool(args.model) and path.is_dir()
    if path.is_file():
        raise bad_input(f"{path} is a file: give a folder of safetensors, or copy a GGUF file into the store")
    if not is_folder and not re.fullmatch(REPOSITORY, args.model):
        raise bad_input(
            f"unknown model {args.model!r}, and there is no such folder: "
            f"give {', '.join(RECIPES)}, a folder, or OWNER/REPOSITORY [FILE.gguf]"
        )
    from llmuxd.tools.pull.fine_tunes import Choices, pull_folder, pull_repository

    choices = Choices(args.name, args.quantisation, args.memory, args.base)
    return pull_folder(path, choices) if is_folder else pull_repository(args.model, choices)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
