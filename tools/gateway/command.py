"""`llmuxctl gateway`: OpenAI's HTTP APIs, as one more client of the socket."""

import argparse
import os
from pathlib import Path

from llmuxd.tools.ctl.exit_codes import Exit, bad_input, failure
from llmuxd.tools.ctl.extras import missing_extra
from llmuxd.tools.gateway.access import is_loopback

KEY_VARIABLE = "LLMUXD_GATEWAY_KEY"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", default="127.0.0.1", help="address to listen on; any but loopback needs a key"
    )
    parser.add_argument("--port", type=port, default=8080, help="default: 8080; 0 takes a free one")
    # Not the key itself: every user can read a command line.
    parser.add_argument("--key-file", type=Path, help=f"file that holds the API key (or set {KEY_VARIABLE})")


def port(text: str) -> int:
    if not 0 <= int(text) <= 65535:
        raise argparse.ArgumentTypeError("a port is from 0 to 65535")
    return int(text)


def run(args: argparse.Namespace) -> int:
    try:
        key = _read_key(args.key_file)
    except (OSError, ValueError) as error:
        raise bad_input(f"cannot use the key in {args.key_file or KEY_VARIABLE}: {error}") from None
    if key is None and not is_loopback(args.host):
        raise bad_input(
            f"other machines could reach {args.host!r}: give a key in --key-file or {KEY_VARIABLE}"
        )
    try:
        from llmuxd.tools.gateway.server import serve
    except ModuleNotFoundError as error:
        raise missing_extra("gateway", error) from None
    try:
        serve(args.socket, args.host, args.port, key)
    except OSError as error:
        raise failure(f"cannot listen on {args.host} port {args.port}: {error.strerror or error}") from None
    return Exit.OK


def _read_key(file: Path | None) -> str | None:
    text = file.read_text(encoding="utf-8-sig") if file else os.environ.get(KEY_VARIABLE) or None
    if text is None:
        return None
    key = text.strip()
    if not (key and key.isascii() and key.isprintable()):
        raise ValueError("a key is one line of printable ASCII")
    return key
