"""llmuxctl doctor: checks the running daemon, or the one that would start, and says how to fix each fault."""

import argparse
import contextlib
import os
import pwd
import textwrap
from collections.abc import Iterator
from pathlib import Path

from llmuxd.board.cpu import cpu_features
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.common.escaping import harmless
from llmuxd.daemon.config import load_config, state_directory
from llmuxd.daemon.observe.console.formatting import COLUMNS, clipped
from llmuxd.daemon.observe.console.model_views import NAME_COLUMNS, sleep_summary
from llmuxd.daemon.observe.console.views import health_summary, threads_summary
from llmuxd.protocol.address import client_socket_path
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.status import ModelInfo, Sleep, Status
from llmuxd.tools.ctl import engine_checks, system_checks
from llmuxd.tools.ctl.connection import operator
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.finding import Finding
from llmuxd.tools.ctl.output import DIM, GREEN, RED, YELLOW, paint, print_json
from llmuxd.tools.ctl.system_checks import Account

SERVICE_CONFIG = Path("/etc/llmuxd.conf")
SERVICE_STATE = Path("/var/lib/llmuxd")
SERVICE_MODELS = Path("/usr/local/share/llmuxd/models")
SERVICE_USER = "llmuxd"
STYLES = {"ok": GREEN, "warn": YELLOW, "fail": RED, "skip": DIM}
MARGIN = " " * 17
RELIEF = {
    "heat": "cool the board, or give llmuxd fewer `threads`",
    "memory": "other programs leave llmuxd too little: stop some, or use a smaller model",
    "latency": "send less at once, use a smaller model, or raise `first_text_target_ms`",
    "disk": "check the storage under the state directory, and the kernel's log",
}
RESTART = "restart it (systemctl restart llmuxd) if this lasts, and read its log (journalctl -u llmuxd)"

Checks = Iterator[tuple[str, Finding]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help=f"default: {SERVICE_CONFIG}, if it exists")
    parser.add_argument("--model", metavar="FILE", help="as for llmuxd")
    parser.add_argument("--memory", metavar="SIZE", help="as for llmuxd")
    parser.epilog = "These describe the daemon that would start. A running one is asked for its own settings."


def run(args: argparse.Namespace) -> int:
    findings = {}
    for name, finding in _checks(args):
        findings[name] = finding
        if not args.json:
            _print(name, finding)
    healthy = all(finding.result != "fail" for finding in findings.values())
    if args.json:
        checks = [{"check": name, **finding._asdict()} for name, finding in findings.items()]
        print_json({"ok": healthy, "checks": checks})
    return Exit.OK if healthy else Exit.FAILED


def _checks(args: argparse.Namespace) -> Checks:
    yield "cpu", engine_checks.check_cpu(cpu_features())
    config_file = args.config or (SERVICE_CONFIG if os.path.exists(SERVICE_CONFIG) else None)
    given = {"config": config_file, "socket": args.socket, "model": args.model, "memory": args.memory}
    daemon_arguments = [f"--{name}={value}" for name, value in given.items() if value]
    try:
        config = load_config(daemon_arguments)
    except StartupError as error:
        config = None
        yield "config", Finding("fail", str(error), "correct it; llmuxd --help lists the settings")
    is_service = config_file is not None and Path(config_file) == SERVICE_CONFIG
    if is_service and config and not config.model_dir:
        # The service does not see the store that `pull` fills in this user's home.
        daemon_arguments.append(f"--model-dir={SERVICE_MODELS}")
    socket = Path((config and config.socket) or args.socket or client_socket_path())
    yield "socket", system_checks.check_socket(socket)
    try:
        with operator(str(socket), connect_s=0) as client:
            status, models, setup = client.status(), client.models(), client.diagnostics()["setup"]
    except LlmuxdError as error:
        is_down = error.details.keys() == {"socket"}
        yield "daemon", _unreachable(error, is_down)
        # Beside a daemon that we merely cannot talk to, a second copy of the model could exhaust the board.
        if config and is_down:
            yield from zip(("memory", "alignment"), engine_checks.try_plan(daemon_arguments), strict=True)
        if config:
            account = _future_account(is_service)
            state_dir = state_directory(config) if account.uid == os.getuid() else SERVICE_STATE
            yield from _places(config.state_dir or state_dir, config.serial, account)
    else:
        yield "daemon", _health(status)
        yield "models", _models(status, models)
        yield "sleep", _sleep(status["sleep"])
        yield "engine", Finding("ok", threads_summary(status["scheduler"]))
        yield "memory", engine_checks.check_running_memory(status["memory"])
        yield "alignment", engine_checks.check_alignment(status["kv"]["alignment"])
        yield from _places(Path(setup["state_dir"]), setup["serial"], Account.of(setup["uid"], setup["pid"]))


def _places(state_dir: Path, serial: str | Path | None, account: Account) -> Checks:
    yield "state", system_checks.check_state_directory(state_dir, account)
    yield "serial", system_checks.check_serial(serial, account)


def _future_account(is_service: bool) -> Account:
    if is_service:
        with contextlib.suppress(KeyError):
            return Account.of(pwd.getpwnam(SERVICE_USER).pw_uid)
    return Account.of(os.getuid())


def _unreachable(error: LlmuxdError, is_down: bool) -> Finding:
    if is_down:
        fix = "mend any other failure, then run llmuxd, or: systemctl start llmuxd"
        return Finding("fail", f"nothing is listening on {error.details['socket']}", fix)
    return Finding("fail", error.message, "see the socket check" if error.details else RESTART)


def _health(status: Status) -> Finding:
    health = status["health"]
    detail = f"serving {clipped(status['model'], NAME_COLUMNS)}; {health_summary(status)}"
    if health["state"] == "stalled":
        return Finding("fail", detail, RESTART)
    if health["cause"]:
        return Finding("warn", detail, RELIEF.get(health["cause"]))
    if (disk := status["kv"]["disk"]) not in ("on", "off"):
        return Finding(
            "warn", f"{detail}; KV is not being saved: {disk}", "see `llmuxctl kv` and the state check"
        )
    return Finding("ok", detail)


def _models(status: Status, models: list[ModelInfo]) -> Finding:
    """Only what is known already: trying a model would wake the daemon."""
    default = status["models"][0]
    readable = {default["name"]: False} | {model["name"]: model["readable"] for model in models}
    problems = {model["name"]: problem for model in models if (problem := model["problem"])} | {
        name: f"{clipped(name, NAME_COLUMNS)}: its file is gone or unreadable"
        for name in readable
        if not readable[name]
    }
    if problems:
        return Finding(
            "fail" if default["state"] == "unloaded" and default["name"] in problems else "warn",
            "\n".join(problems.values()),
            "put a usable file there, and let the daemon's user read it: a model is read again at each load",
        )
    lines = [f"{clipped(model['name'], NAME_COLUMNS)}: {model['state']}" for model in status["models"]]
    if others := {model["name"] for model in models} - {model["name"] for model in status["models"]}:
        lines.append(f"{len(others)} more in `llmuxctl models`")
    return Finding("ok", "\n".join(lines))


def _sleep(sleep: Sleep) -> Finding:
    if sleep["held"]:
        return Finding("warn", sleep_summary(sleep), "if nothing needs the memory now: llmuxctl wake")
    if not sleep["asleep"]:
        return Finding("ok", sleep_summary(sleep))
    condition = " if there is room" if sleep["cause"] == "memory" else ""
    return Finding("ok", f"{sleep_summary(sleep)}; the next turn wakes it{condition}")


def _print(name: str, finding: Finding) -> None:
    text = finding.detail + (f"\nfix: {finding.fix}" if finding.fix else "")
    # Paths and commands stay whole, so that they can be copied.
    wrapper = textwrap.TextWrapper(COLUMNS - len(MARGIN), break_long_words=False, break_on_hyphens=False)
    lines = [row for line in harmless(text).splitlines() for row in wrapper.wrap(line)]
    label = f"{paint(f'{finding.result:4}', STYLES[finding.result])}  {name:11}"
    print(label + f"\n{MARGIN}".join(lines), flush=True)
