"""llmuxctl collection load and split: the actions that put a user's files in a collection."""

import argparse
import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

from llmuxd.daemon.common.escaping import one_line
from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.protocol.shapes import CollectionInfo
from llmuxd.tools.ctl.embed import EMBEDDING_MODEL_HELP
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.ctl.output import print_json, progress_line
from llmuxd.tools.ctl.passages import passages
from llmuxd.tools.ctl.turns import add_scheduling_arguments, count, scheduling, utf8
from llmuxd.tools.evaluation.example_file import read_examples, with_one_spelling
from llmuxd.tools.evaluation.task import Task
from llmuxd.tools.evaluation.text_file import bad_line, read_text

# About a paragraph: a longer passage's vector blurs, and a few must fit a chat model's window.
PASSAGE_TOKENS = 128
_PASSAGE_TOKENS_RANGE = range(16, 2049)
_ITEMS_PER_PUT = 64
_MAX_NAME_BYTES = 240  # of a document, so that an id has room for the number


class _Item(NamedTuple):
    fields: dict[str, Any]
    origin: str  # where a person would look for it


def add_load_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="JSON Lines or CSV of text and answer"
    )
    _add_put_arguments(parser)


def add_split_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", type=Path, nargs="+", metavar="FILE", help="text or Markdown")
    add(
        "--max-tokens",
        type=count,
        default=PASSAGE_TOKENS,
        metavar="N",
        help="of a passage (default: %(default)s)",
    )
    _add_put_arguments(parser)


def _add_put_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", type=utf8, metavar="MODEL", help=EMBEDDING_MODEL_HELP)
    parser.add_argument("--replace", action="store_true", help="drop the items that are not in these files")
    add_scheduling_arguments(parser, priority="normal")


def load(client: Client, args: argparse.Namespace) -> None:
    task = Task(labels_calls=True)
    located = [(path, example) for path in args.files for example in read_examples(path, task)]
    examples = with_one_spelling([each for _, each in located], _stored_labels(client, args))
    items: dict[str, _Item] = {}
    for (path, _), example in zip(located, examples, strict=True):
        item = _Item({"text": example.text, "label": example.answer}, f"{path}, line {example.line}")
        # A collection holds a text once, so one of the two answers would be lost.
        if (first := items.setdefault(example.text, item)).fields != item.fields:
            raise bad_line(path, example.line, f"this text has another answer at {first.origin}")
    _show(args, len(items), "examples", *_put(client, args, list(items.values())))


def split(client: Client, args: argparse.Namespace) -> None:
    if args.max_tokens not in _PASSAGE_TOKENS_RANGE:
        raise bad_input(
            f"--max-tokens must be from {_PASSAGE_TOKENS_RANGE[0]} to {_PASSAGE_TOKENS_RANGE[-1]}"
        )
    known = next((each for each in client.collections() if each["name"] == args.name), None)
    args.model, max_tokens = _model_and_room(client, args, known)
    names = {_name_of(path): path for path in args.files}
    items: list[_Item] = []
    num_passages = {}
    for name, path in names.items():
        texts = passages(
            _read_document(path), max_tokens, lambda text: len(client.tokenize(text, args.model))
        )
        # One more than fits is enough to refuse it.
        found = list(itertools.islice(texts, args.limits["collection_items"] + 1 - len(items)))
        items += [
            _Item({"id": f"{name}#{n}", "text": text}, f"{name}#{n}") for n, text in enumerate(found, 1)
        ]
        num_passages[name] = len(found)
        _require_room(args, items)
    total, num_embedded = _put(client, args, items)
    if known and not args.replace:
        for name, num_kept in num_passages.items():
            total = _remove_later_passages(client, args.name, name, num_kept, total)
    # Another document may have been split under the same path, so what gave way is said.
    num_replaced = (known["count"] if known else 0) + len(items) - total
    _show(args, len(items), "passages", total, num_embedded, num_replaced)


def _stored_labels(client: Client, args: argparse.Namespace) -> list[str]:
    """Those that will stay. The ranking of any text has them all."""
    if args.replace:
        return []
    try:
        ranking = client.collection(args.name).classify("label", **scheduling(args)).ranking
    except LlmuxdError as error:
        # It is new, has no labels, or cannot classify as it is, which this load may be about to mend.
        if error.code in (Code.NOT_FOUND, Code.INVALID_REQUEST, Code.TOO_LARGE):
            return []
        raise
    return [each["label"] for each in ranking]


def _name_of(path: Path) -> str:
    return os.fsencode(os.path.normpath(path))[-_MAX_NAME_BYTES:].decode(errors="ignore")


def _read_document(path: Path) -> str:
    text = read_text(path)
    if "\0" in text or text.startswith("%PDF-"):
        raise bad_input(f"{path} is not text or Markdown; convert it first")
    if not text.strip():
        raise bad_input(f"{path} is empty")
    return text


def _model_and_room(
    client: Client, args: argparse.Namespace, known: CollectionInfo | None
) -> tuple[str, int]:
    """The model that will embed the passages, and how many tokens each may have."""
    model = args.model or (known["model"] if known else None)
    longest, excess = "a " * args.max_tokens, 0
    try:
        client.embed([longest], model, **scheduling(args))
    except LlmuxdError as error:
        if error.code != Code.TOO_LARGE or "index" not in error.details:
            raise
        excess = error.details["asked"] - error.details["limit"]
    if model is None:
        embedders = [each for each in client.models() if each["kind"] == "embedding"]
        model = max(embedders, key=lambda each: each["default"])["name"]
    return model, min(args.max_tokens, len(client.tokenize(longest, model)) - excess)


def _require_room(args: argparse.Namespace, items: list[_Item]) -> None:
    if len(items) > (limit := args.limits["collection_items"]):
        message = f"a collection holds at most {limit} items, and {items[limit].origin} would be one more"
        raise LlmuxdError(Code.TOO_LARGE, message, limit=limit)


def _put(client: Client, args: argparse.Namespace, items: list[_Item]) -> tuple[int, int]:
    """Gives the collection's count, and how many items had to be embedded."""
    _require_room(args, items)
    collection, num_put, num_embedded = client.collection(args.name), 0, 0
    with progress_line("items") as show_progress:
        # A replacement is one request, so that a failure leaves the collection as it was.
        for batch in itertools.batched(items, len(items) if args.replace else _ITEMS_PER_PUT, strict=False):
            show_progress(num_put, len(items))
            try:
                fields = [item.fields for item in batch]
                stored = collection.put(fields, model=args.model, replace=args.replace, **scheduling(args))
            except LlmuxdError as error:
                if "index" in error.details:
                    error.message = f"{batch[error.details['index']].origin}: {error.message}"
                elif args.replace and error.code == Code.TOO_LARGE:
                    error.message += ". --replace is one request; `remove --all`, then leave it out"
                if num_put:
                    error.message += (
                        f". The first {num_put} items are stored; loading them again costs nothing"
                    )
                raise
            num_put, num_embedded = num_put + len(batch), num_embedded + stored.embedded
    return int(stored), num_embedded


def _remove_later_passages(client: Client, collection: str, name: str, num_kept: int, total: int) -> int:
    """A document that has become shorter would leave its old end behind. Gives the collection's count."""
    for numbers in itertools.batched(itertools.count(num_kept + 1), _ITEMS_PER_PUT, strict=False):
        before, total = (
            total,
            client.collection(collection).remove([f"{name}#{number}" for number in numbers]),
        )
        if total >= before:
            break
    return total


def _show(
    args: argparse.Namespace,
    num_given: int,
    kind: str,
    total: int,
    num_embedded: int,
    num_replaced: int | None = None,
) -> None:
    if args.json:
        counts = {"count": total, "embedded": num_embedded, "given": num_given}
        print_json(counts if num_replaced is None else counts | {"replaced": num_replaced})
    else:
        done = f"put {num_given} {kind}, embedded {num_embedded}"
        done += f", replaced or removed {num_replaced} earlier ones" * bool(num_replaced)
        print(f"{one_line(args.name)}: {done}, and holds {total}")
