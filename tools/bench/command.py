"""`llmuxctl bench`: measures daemons of its own on this machine, beside their peers if asked."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from llmuxd.board.memory import default_budget
from llmuxd.daemon.config import byte_size
from llmuxd.daemon.storage.model_store import default_model
from llmuxd.protocol.limits import MIB
from llmuxd.protocol.version import VERSION
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.report import as_json, as_markdown
from llmuxd.tools.bench.results import Results
from llmuxd.tools.bench.rig import Rig, announce
from llmuxd.tools.bench.suite import GROUPS, SIDE_BY_SIDE, Suite, select
from llmuxd.tools.engine_source import cache_directory

_MOST_DEFAULT_MEMORY = 400 * MIB  # a workstation is measured as if it were a 512 MB board


def add_rig_arguments(
    parser: argparse.ArgumentParser, model_help: str = "default: what was pulled last"
) -> None:
    """What `open_rig` reads, and the peer and the output file."""
    add = parser.add_argument
    add("--model", type=Path, metavar="FILE", help=model_help)
    add(
        "--memory",
        type=byte_size,
        metavar="SIZE",
        help="for every server (default: what is free, up to 400M)",
    )
    add("--threads", type=_positive, metavar="N", default=min(4, len(os.sched_getaffinity(0))))
    add(
        "--repeat", type=_positive, metavar="N", help="rounds of the workloads that take seconds (default: 3)"
    )
    add("--quick", action="store_true", help="small sizes, to see that it all runs; the figures mean little")
    add(
        "--peer",
        type=_program,
        metavar="PATH",
        help="llama-server, from python -m llmuxd.tools.bench.peer_build",
    )
    add("--output", type=_new_file, metavar="FILE.json", help="every figure with its samples")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_rig_arguments(parser)
    add = parser.add_argument
    add("--only", type=_names, default=[], metavar="NAME,...", help="workloads or groups, listed below")
    add("--ollama", type=_program, metavar="PATH", help="default: with --peer, the one on PATH")
    add("--chart", type=_new_file, metavar="FILE.svg", help="the side-by-side figures; needs the bench extra")
    parser.epilog = "\n".join(f"{group}: {', '.join(names)}" for group, names in GROUPS.items())


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    return text.lower().replace(",", " ").split()


def _program(text: str) -> Path:
    if found := shutil.which(text):
        return Path(found).absolute()
    raise argparse.ArgumentTypeError(f"{text!r} is not a program")


def model_file(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"there is no model file {text}")
    return Path(text).resolve()


def _new_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} cannot be written")
    return path


def run(args: argparse.Namespace) -> int:
    try:
        results = _measure(args)
    except BenchError as error:
        print(f"llmuxctl bench: {error}", file=sys.stderr)
        return 1
    print(as_json(results) if args.json else as_markdown(results))
    if args.chart and results.comparisons:
        from llmuxd.tools.bench.chart import draw_chart

        draw_chart(results, args.chart)
    return 1 if results.failures else 0


def print_results(results: Results, output: Path | None) -> int:
    """Gives the exit status."""
    print(as_markdown(results))
    if output:
        output.write_text(as_json(results) + "\n")
    return 1 if results.failures else 0


def _measure(args: argparse.Namespace) -> Results:
    chosen = select(args.only)
    if args.chart:
        _check_chart(args.chart, chosen)
    ollama = args.ollama or (_program("ollama") if args.peer and shutil.which("ollama") else None)
    with open_rig(args) as rig:
        announce(f"{len(chosen)} workloads; this machine reads {rig.prompt_rate:.0f} tokens a second.")
        results = Results(describe_setup(rig))
        suite = Suite(rig, results, args.peer, ollama)
        for group, name in chosen:
            suite.run(group, name)
            if args.output:  # after each, so that an interrupted run keeps what it has
                args.output.write_text(as_json(results) + "\n")
    return results


@contextlib.contextmanager
def open_rig(args: argparse.Namespace) -> Iterator[Rig]:
    if not (model := args.model or default_model()):
        raise BenchError("there is no model: run `llmuxctl pull`, or give --model")
    memory_bytes = args.memory or min(default_budget(), _MOST_DEFAULT_MEMORY)
    # Not the temporary directory, which is often in memory: KV must go to a real disk.
    cache_directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=cache_directory()) as work:
        repeat = args.repeat or (1 if args.quick else 3)
        rig = Rig(model.absolute(), memory_bytes, args.threads, repeat, args.quick, Path(work))
        rig.calibrate()
        yield rig


def _check_chart(path: Path, chosen: list[tuple[str, str]]) -> None:
    if path.suffix.lower() not in (".svg", ".png"):
        raise BenchError("--chart is an .svg or .png file")
    if not importlib.util.find_spec("matplotlib"):
        raise BenchError(f"--chart needs matplotlib: {sys.executable} -m pip install matplotlib")
    if all(group != SIDE_BY_SIDE for group, _ in chosen):
        raise BenchError(f"--chart draws the {SIDE_BY_SIDE} workloads, and --only names none")


def describe_setup(rig: Rig) -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "unnamed CPU")
    engine = importlib.metadata.version("llama-cpp-python")
    return {
        "model": rig.model.stem,
        "memory": f"{rig.memory_bytes // MIB} MiB",
        "threads": str(rig.threads),
        "machine": f"{cpu}, {platform.machine()}, {len(os.sched_getaffinity(0))} cores",
        "software": f"llmuxd {VERSION}, llama-cpp-python {engine}, Python {platform.python_version()}",
        "sizes": "reduced by --quick, so titles and targets do not apply" if rig.quick else "full",
    }
