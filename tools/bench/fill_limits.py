"""Peak memory with each limit filled in turn and with all at once, and how a quiet app fares meanwhile."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from llmuxd.daemon.config import byte_size
from llmuxd.daemon.storage.model_file import read_header
from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB
from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.greedy import KINDS, greedy_app
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.rig import SYSTEM, Rig

# Caches first, then bytes, then counts, which would have the rest refused.
_TOGETHER = (
    *("tokenizing", "named histories", "histories", "tools", "unfinished input", "schemas", "huge turns"),
    *("unread output", "appends", "long turns", "short turns"),
    *("names", "names", "names", "sessions", "sessions", "largest messages", "connections"),
)
_RETRIEVAL = ("items", "long items", "collections", "embeddings")
_WITH_ANY_MODEL = ("unfinished input", "largest messages", "connections")
_ALL = "all together"
_QUIET_TIMEOUT_MS = 60_000


@contextlib.contextmanager
def _filled(daemon: OwnDaemon, kinds: Sequence[str], emoji: bool) -> Iterator[str]:
    """Gives what was reached."""
    with contextlib.ExitStack() as apps:
        for kind in kinds:
            apps.enter_context(greedy_app(daemon.socket, kind, "background", emoji))
        status = daemon.client.status()
        yield (
            f"{status['sessions']['open']} sessions, {status['sessions']['connections']} connections, "
            f"{status['scheduler']['waiting']} turns waiting, "
            f"{status['memory']['buffered_bytes'] / MIB:.1f} MiB buffered"
        )


def fill_every_limit(daemon: OwnDaemon, rig: Rig) -> str:
    """Returns what was reached."""
    kinds = ("histories", "long turns", "sessions") if rig.quick else _TOGETHER
    with _filled(daemon, kinds, emoji=True) as reached:
        return reached


def _quiet_turn(daemon: OwnDaemon, priority: Priority, chats: bool) -> str:
    try:
        with Client(daemon.socket) as client:
            if chats:
                session = client.open(SYSTEM, priority=priority)
                session.chat("Hello.", max_tokens=4, timeout_ms=_QUIET_TIMEOUT_MS)
            else:
                client.embed(["Hello."], priority=priority, timeout_ms=_QUIET_TIMEOUT_MS)
    except LlmuxdError as error:
        return error.code
    return "served"


def main() -> int:
    parser = argparse.ArgumentParser("python -m llmuxd.tools.bench.fill_limits", description=__doc__)
    add = parser.add_argument
    add("--model", type=Path, required=True, metavar="FILE")
    add("--memory", type=byte_size, required=True, metavar="SIZE")
    add("--threads", type=int, default=1)
    add("--apps", type=int, default=3, help="greedy processes for each limit that is filled alone")
    add("--only", nargs="+", choices=[*KINDS, _ALL], metavar="ROW", help="default: all that suit the model")
    add("--text", nargs="+", choices=["ascii", "emoji"], default=["ascii", "emoji"])
    args = parser.parse_args()
    chats = read_header(args.model).kind == "chat"
    together = (*_RETRIEVAL, *(_TOGETHER if chats else _WITH_ANY_MODEL))
    rows = args.only or [*(kind for kind in KINDS if kind in together), _ALL]
    options = {"model": args.model, "memory": args.memory, "threads": args.threads}
    print(
        "| filled | text | peak MiB | plan MiB | quiet app: normal, interactive | reached |\n"
        + "|---" * 6
        + "|"
    )
    highest = 0
    # Not the temporary directory, which is often in memory.
    with tempfile.TemporaryDirectory(dir=".") as work:
        for row, text in ((row, text) for row in rows for text in args.text):
            kinds = together if row == _ALL else [row] * args.apps
            with OwnDaemon(Path(work), options) as daemon, _filled(daemon, kinds, text == "emoji") as reached:
                quiet = f"{_quiet_turn(daemon, 'normal', chats)}, {_quiet_turn(daemon, 'interactive', chats)}"
                peak, plan = daemon.peak_bytes(), sum(daemon.client.status()["memory"]["plan"].values())
            print(
                f"| {row} | {text} | {peak / MIB:.1f} | {plan / MIB:.1f} | {quiet} | {reached} |", flush=True
            )
            highest = max(highest, peak)
    print(f"\nThe highest peak is {highest / MIB:.1f} of {args.memory / MIB:.0f} MiB.")
    return int(highest > args.memory)


if __name__ == "__main__":
    sys.exit(main())
