"""The soak's command line."""

import argparse
import asyncio
import functools
import signal
import tempfile
from pathlib import Path

from llmuxd.daemon.storage.model_store import default_model
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.link import Fault
from llmuxd.tools.soak.parts import DEFAULT_SLEEPS, PARTS, Soak
from llmuxd.tools.soak.run import APPS, Length

_DEFAULT_SECONDS = 1200
_DEFAULT_BACKLOG_SECONDS = 180


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m llmuxd.tools.soak",
        description=f"Checks the promises of a daemon of its own under greedy apps and {APPS} unruly ones.",
        epilog="The daemon's state goes under $TMPDIR. SIGTERM ends the run early, with a verdict.",
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", type=Path, metavar="FILE", help="default: what `llmuxctl pull` fetched")
    model.add_argument("--tiny", action="store_true", help="use a random-weight model; needs llmuxd[pull]")
    parser.add_argument("--other", type=Path, metavar="FILE", help="a second model, for the sleep part")
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--seconds", type=_positive, metavar="N", help=f"of the mixed load; default {_DEFAULT_SECONDS}"
    )
    length.add_argument("--turns", type=_positive, metavar="N")
    parser.add_argument(
        "--backlog-seconds",
        type=_positive,
        default=_DEFAULT_BACKLOG_SECONDS,
        metavar="N",
        help="of the urgency part; default %(default)s",
    )
    parser.add_argument(
        "--sleeps",
        type=_positive,
        default=DEFAULT_SLEEPS,
        metavar="N",
        help="of the sleep part; default %(default)s",
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument(
        "--slowdown", type=_positive, default=1, metavar="N", help="let the daemon run for 1/N of the time"
    )
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    parser.add_argument("--memory", metavar="SIZE", help="the daemon's budget")
    parser.add_argument("--threads", type=_positive, metavar="N", help="the daemon's engine threads")
    parser.add_argument(
        "--kv-writes", metavar="SIZE", help="KV that it may write (default: its usual allowance for flash)"
    )
    return parser


def _models(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, directory: Path
) -> tuple[Path, Path | None]:
    """The default model, and the other one if there is one."""
    model, other = arguments.model or default_model(), arguments.other
    if arguments.tiny:
        try:
            from llmuxd.tools.soak.tiny_models import write_tiny_model
        except ImportError as error:
            parser.error(f"--tiny needs {error.name}: install llmuxd[pull], or give --model")
        directory.mkdir()
        write_tiny_model(model := directory / "tiny.gguf", "llama")
        if other is None:
            write_tiny_model(other := directory / "other.gguf", "llama", seed=1)
    if model is None:
        parser.error("there is no model: run `llmuxctl pull`, or give --model or --tiny")
    for path in filter(None, (model, other)):
        if not path.is_file():
            parser.error(f"there is no model file {path}")
    # A link's name is not the model's.
    model, other = model.resolve(), other and other.resolve()
    if other and other.stem == model.stem:
        parser.error(f"--other must be another model than {model.name}")
    return model, other


async def _run(soak: Soak, arguments: argparse.Namespace) -> list[Check]:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, soak.stop.set)
    length = (
        Length(turns=arguments.turns) if arguments.turns else Length(arguments.seconds or _DEFAULT_SECONDS)
    )
    return await soak.run(arguments.only, length, arguments.backlog_seconds)


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    say = functools.partial(print, flush=True)
    with tempfile.TemporaryDirectory(prefix="llmuxd-soak-") as name:
        model, other = _models(parser, arguments, Path(name, "models"))
        options = {
            "memory": arguments.memory,
            "threads": arguments.threads,
            "kv_write_burst_bytes": arguments.kv_writes,
        }
        soak = Soak(
            Path(name), model, options, say, arguments.seed, arguments.slowdown, other, arguments.sleeps
        )
        try:
            checks = asyncio.run(_run(soak, arguments))
        except (Fault, BenchError) as fault:
            say(f"FAILED {fault}")
            return 1
        except KeyboardInterrupt:
            return 130
    failures = [check.name for check in checks if check.passed is False]
    say(f"\nFAILED {'; '.join(failures)}" if failures else "\nno check failed")
    return int(bool(failures))
