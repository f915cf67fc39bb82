"""llmuxctl collection: its actions, and those that only ask."""

import argparse
import textwrap
from collections.abc import Callable

from llmuxd.daemon.common.escaping import harmless, one_line
from llmuxd.daemon.observe.console.formatting import table
from llmuxd.protocol.client import Client
from llmuxd.tools.ctl import collection_fill
from llmuxd.tools.ctl.exit_codes import Exit, bad_input
from llmuxd.tools.ctl.options import add_global_arguments
from llmuxd.tools.ctl.output import DIM, note, paint, print_json, print_model_text
from llmuxd.tools.ctl.standard_input import read_piped
from llmuxd.tools.ctl.turns import add_scheduling_arguments, count, greet, scheduling, utf8, warn_of_hold


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add(
        name: str, act: Callable[[Client, argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=summary, description=summary)
        add_global_arguments(action)
        action.set_defaults(act=act, timeout=None)
        if act is not _list:
            action.add_argument("name", type=utf8, metavar="NAME", help="the collection")
        return action

    collection_fill.add_load_arguments(add("load", collection_fill.load, "put in files of examples"))
    collection_fill.add_split_arguments(add("split", collection_fill.split, "put in documents, as passages"))
    classify = add("classify", _classify, "print the label that fits a text, or nothing if none does")
    classify.add_argument("--threshold", type=float, metavar="SCORE", help="in place of the collection's own")
    search = add("search", _search, "print the items that are nearest to a text in meaning")
    search.add_argument("--limit", type=count, metavar="N", help="how many")
    for action in classify, search:
        action.add_argument("text", nargs="*", type=utf8, metavar="TEXT", help="left out: standard input")
        add_scheduling_arguments(action, priority="normal")
    add("list", _list, "list this user's collections")
    remove = add("remove", _remove, "remove items, or erase the collection")
    remove.add_argument("ids", nargs="*", type=utf8, metavar="ID", help="as `search` shows them")
    remove.add_argument("--all", action="store_true", help="erase the collection")


def run(args: argparse.Namespace) -> int:
    with Client(args.socket) as client:
        args.limits = greet(client, args)["limits"]
        if args.act not in (_list, _remove):
            warn_of_hold(client)
        args.act(client, args)
    return Exit.OK


def _text(args: argparse.Namespace) -> str:
    text = " ".join(args.text) if args.text else read_piped(args.limits["collection_text_bytes"])
    if not text.strip():
        raise bad_input("the text is empty: give one, or pipe it in")
    return text.strip()


def _classify(client: Client, args: argparse.Namespace) -> None:
    found = client.collection(args.name).classify(_text(args), threshold=args.threshold, **scheduling(args))
    if args.json:
        print_json(found._asdict())
    elif found.label is not None:
        print_model_text(found.label + "\n")
    else:
        nearest = "".join(f"the nearest is {one_line(each['label'])}, " for each in found.ranking[:1])
        note(f"none of these: {nearest}confidence {found.confidence:.2f}, threshold {found.threshold:.2f}")


def _search(client: Client, args: argparse.Namespace) -> None:
    hits = client.collection(args.name).search(_text(args), args.limit, **scheduling(args))
    if args.json:
        print_json({"hits": [hit._asdict() for hit in hits]})
        return
    for hit in hits:
        print(paint(one_line(f"{hit.score:.3f}  {hit.id}  {hit.label or ''}".rstrip()), DIM))
        print(textwrap.indent(harmless(hit.text), "    "))


def _list(client: Client, args: argparse.Namespace) -> None:
    collections = client.collections()
    if args.json:
        print_json({"collections": collections})
    elif collections:
        rows = [(each["count"], each["model"], each["name"]) for each in collections]
        print("\n".join(table([("ITEMS", "MODEL", "NAME"), *rows], "><<")))
    else:
        note("This user has no collections; `llmuxctl collection load` makes one.")


def _remove(client: Client, args: argparse.Namespace) -> None:
    # A script's empty list of ids must not erase everything.
    if bool(args.ids) == args.all:
        raise bad_input("give either the ids to remove, or --all to erase the collection")
    collection = client.collection(args.name)
    num_before = collection.remove([])
    num_left = collection.remove(args.ids or None)
    if args.json:
        print_json({"count": num_left})
    else:
        outcome = "is erased" if args.all else f"holds {num_left}"
        print(f"{one_line(args.name)}: removed {num_before - num_left}, and {outcome}")
