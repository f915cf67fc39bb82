"""Starts a daemon in a temporary directory, soaks it and prints the verdict."""

import argparse
import asyncio
import functools
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from llmuxd.daemon.model_store import default_model
from llmuxd.tools.bench.process import BenchError, Process, is_listening
from llmuxd.tools.soak.app import STALL_SECONDS
from llmuxd.tools.soak.link import Fault
from llmuxd.tools.soak.run import APPS, Length, Outcome, Run
from llmuxd.tools.soak.script import WINDOW
from llmuxd.tools.soak.verdict import Check, describe, judge

_DEFAULT_SECONDS = 1200
_LOG_LINES = 40
_DAEMON_OPTIONS = {
    # Far less than the apps' histories, so that turns are suspended and blocks evicted all the time.
    "context": WINDOW,
    "kv_tokens": 4 * WINDOW,
    # All the apps are one process, and each has a second session and connection at times.
    "sessions_per_client": 256,
    "connections_per_client": 256,
    "unread_output_timeout_ms": STALL_SECONDS * 1000,
}
# A disk tier of twice the model's size holds a few hundred blocks, so it too fills and turns over.
_DISK_BYTES_PER_MODEL_BYTE = 2
_LEAST_DISK_BYTES = 4 * 1024 * 1024


def soak(
    directory: Path, model: Path, length: Length, seed: int, say: Callable[[str], None], **options: object
) -> tuple[Outcome, list[Check]]:
    """`options` are configuration keys. A broken promise raises Fault, with the log's last lines."""
    socket, state, log = directory / "llmuxd.sock", directory / "state", directory / "log"
    disk_bytes = max(_LEAST_DISK_BYTES, _DISK_BYTES_PER_MODEL_BYTE * model.stat().st_size)
    places = {"model": model, "socket": socket, "state_dir": state, "kv_disk_bytes": disk_bytes}
    options = {**_DAEMON_OPTIONS, **places, **options}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items() if value is not None]
    process = Process([sys.executable, "-m", "llmuxd.daemon", *flags], log)
    process.wait_until(lambda: is_listening(socket))
    try:
        outcome = asyncio.run(Run(socket, process.pid, length, seed, say).outcome())
        # Listed before the stop, which would tidy away what a running daemon had forgotten.
        block_files = [path.name for path in state.glob("kv/*/*")]
        process.stop()
    except (Fault, OSError) as fault:
        raise Fault(f"{fault}\n{_log_ending(log)}") from None
    finally:
        process.stop(kill=True)
    checks = judge(outcome, log.read_text(errors="replace"), block_files)
    if not checks[0].passed:
        say(_log_ending(log))
    return outcome, checks


def _log_ending(log: Path) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-_LOG_LINES:])


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m llmuxd.tools.soak",
        description=f"Drives a daemon of its own with {APPS} unruly apps, and checks its promises.",
        epilog="The daemon's state goes under $TMPDIR. SIGTERM ends the run early, with a verdict.",
    )
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", type=Path, metavar="FILE", help="default: what `llmuxctl pull` fetched")
    model.add_argument("--tiny", action="store_true", help="use a random-weight model; needs llmuxd[pull]")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--seconds", type=_positive, metavar="N", help=f"default {_DEFAULT_SECONDS}")
    length.add_argument("--turns", type=_positive, metavar="N")
    parser.add_argument("--seed", type=int, default=1, metavar="N")
    parser.add_argument("--memory", metavar="SIZE", help="the daemon's budget")
    parser.add_argument("--threads", type=_positive, metavar="N", help="the daemon's engine threads")
    parser.add_argument(
        "--kv-writes", metavar="SIZE", help="KV that it may write (default: its usual allowance for flash)"
    )
    return parser


def _model(parser: argparse.ArgumentParser, arguments: argparse.Namespace, directory: Path) -> Path:
    if arguments.tiny:
        try:
            from llmuxd.tools.soak.tiny_models import write_tiny_model
        except ImportError as error:
            parser.error(f"--tiny needs {error.name}: install llmuxd[pull], or give --model")
        write_tiny_model(directory / "tiny.gguf", "llama")
        return directory / "tiny.gguf"
    model: Path | None = arguments.model or default_model()
    if model is None:
        parser.error("there is no model: run `llmuxctl pull`, or give --model or --tiny")
    if not model.is_file():
        parser.error(f"there is no model file {model}")
    return model


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    length = (
        Length(turns=arguments.turns) if arguments.turns else Length(arguments.seconds or _DEFAULT_SECONDS)
    )
    say = functools.partial(print, flush=True)
    with tempfile.TemporaryDirectory(prefix="llmuxd-soak-") as name:
        model = _model(parser, arguments, Path(name))
        options = {
            "memory": arguments.memory,
            "threads": arguments.threads,
            "kv_write_burst_bytes": arguments.kv_writes,
        }
        try:
            outcome, checks = soak(Path(name), model, length, arguments.seed, say, **options)
        except (Fault, BenchError) as fault:
            say(f"FAILED {fault}")
            return 1
        except KeyboardInterrupt:
            return 130
    say("\n".join([*describe(outcome), *map(str, checks)]))
    return int(any(check.passed is False for check in checks))
