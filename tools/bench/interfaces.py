"""The same turn through each way into the daemon.

It opens a session, asks for one token after a prompt that is cached, and closes: the engine takes a single
step, and the rest is the interface and the daemon's handling of the text.
"""

import asyncio
import contextlib
import importlib.util
import os
import pty
import select
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from llmuxd import tools
from llmuxd.daemon.observe.console.line_editor import PROMPT
from llmuxd.protocol.async_client import AsyncClient
from llmuxd.tools.bench.http_driver import HttpConversation
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import HANG_SECONDS, BenchError, Process, Skipped, free_port, is_listening
from llmuxd.tools.bench.results import Row, milliseconds, since_ms, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.wire import Wire

_LLMUXCTL = [sys.executable, "-m", "llmuxd.tools.ctl.main"]

# Gives the milliseconds of so many turns with a text.
Timer = Callable[[OwnDaemon, Rig, str, int], list[float]]


def _repeat(action: Callable[[], object], rounds: int) -> list[float]:
    return [milliseconds(action) for _ in range(rounds)]


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"{command[0]} failed: {done.stderr.strip()[-300:]}")
    return done.stdout


def _wire(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    def turn() -> None:
        session = wire.call("session.open", system=SYSTEM)["session"]
        wire.call("session.chat", session=session, text=text, max_tokens=1, temperature=0)
        wire.call("session.close", session=session)

    with contextlib.closing(Wire(daemon.socket)) as wire:
        return _repeat(turn, rounds)


def _blocking(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    return [daemon.ask(SYSTEM, text, 1) for _ in range(rounds)]


def _asyncio(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    async def turns() -> list[float]:
        samples = []
        async with AsyncClient(daemon.socket) as client:
            for _ in range(rounds):
                started = time.monotonic()
                async with client.open(SYSTEM) as session:
                    await session.chat(text, max_tokens=1, temperature=0)
                samples.append(since_ms(started))
        return samples

    return asyncio.run(turns())


def _c(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    program = rig.work / "turn_timer"
    library = Path(tools.__file__).with_name("c")
    if not (library.is_dir() and shutil.which("cc")):
        raise Skipped("it needs a source checkout and a C compiler")
    if not program.exists():
        sources = [source for source in library.glob("*.c") if source.name != "example.c"]
        timer = Path(__file__).with_name("turn_timer.c")
        try:
            msgpack = _run(
                "sh", "-c", "pkg-config --cflags --libs msgpack-c || pkg-config --cflags --libs msgpack"
            )
        except BenchError:
            raise Skipped("it needs pkg-config and msgpack-c") from None
        _run("cc", "-O2", "-pthread", "-I", library, timer, *sources, *msgpack.split(), "-o", program)
    return list(map(float, _run(program, daemon.socket, SYSTEM, text, rounds).split()))


def _llmuxctl(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    ask = ["--socket", daemon.socket, "ask", "--system", SYSTEM, "--max-tokens", 1, "--temperature", 0, text]
    return _repeat(partial(_run, *_LLMUXCTL, *ask), min(rounds, 7))


def _gateway(daemon: OwnDaemon, rig: Rig, text: str, rounds: int) -> list[float]:
    if not importlib.util.find_spec("aiohttp"):
        raise Skipped("it needs the gateway extra")
    port = free_port()
    command = [*_LLMUXCTL, "--socket", daemon.socket, "gateway", "--port", port]
    gateway = Process(command, rig.work / "gateway.log", {"LLMUXD_GATEWAY_KEY": ""})
    gateway.wait_until(lambda: is_listening(port))
    try:
        return _repeat(lambda: HttpConversation(port, SYSTEM, []).say(text, 1), rounds)
    finally:
        gateway.stop()


_TIMERS: dict[str, Timer] = {
    "the wire": _wire,
    "the blocking client": _blocking,
    "the asyncio client": _asyncio,
    "the C client": _c,
    "llmuxctl ask, launch included": _llmuxctl,
    "the gateway": _gateway,
}


def each_interface(rig: Rig) -> Iterator[Row | Skipped]:
    prose = rig.prose("interfaces")
    with rig.daemon() as daemon:
        for tokens in (12, rig.size(1200, 200)):
            text = prose.passage(tokens)
            daemon.converse(SYSTEM).say(text, 1)  # left open, since closing a session erases its KV
            for name, timer in _TIMERS.items():
                title = f"one token after {tokens:,} cached ones, through {name}"
                try:
                    yield timing(title, timer(daemon, rig, text, rig.size(20, 3)))
                except Skipped as reason:
                    yield Skipped(f"{title}: {reason}")


def launch(rig: Rig) -> Iterator[Row]:
    with rig.daemon() as daemon:
        start_ups = []
        for _ in range(rig.repeat):
            daemon.restart()
            start_ups.append(daemon.start_up_ms)
        yield timing("daemon start-up, to its first answer", start_ups)
        status = partial(_run, *_LLMUXCTL, "--socket", daemon.socket, "status")
        yield timing("llmuxctl status, launch to exit", _repeat(status, rig.size(9, 2)))
    yield timing(
        "for scale: Python doing nothing", _repeat(partial(_run, sys.executable, "-c", ""), rig.size(9, 2))
    )


def pure_python_msgpack(rig: Rig) -> Iterator[Row]:
    for name, env in (("compiled", {}), ("pure-Python", {"MSGPACK_PUREPYTHON": "1"})):
        with OwnDaemon(rig.work, rig.options | {"speculate": False}, env=env) as daemon:
            yield timing(f"status, with {name} msgpack", _repeat(daemon.client.status, 100))
            daemon.ask(SYSTEM, "Tell me a long story.", rig.size(96, 16))
            yield Row(f"decode rate, with {name} msgpack", daemon.turns[-1].decode_rate, "tokens/s")


def console(rig: Rig) -> Iterator[Row]:
    def read_prompt() -> None:
        output = b""
        while not output.endswith(PROMPT):
            if not select.select([terminal], [], [], HANG_SECONDS)[0]:
                raise BenchError("the console did not answer")
            output += os.read(terminal, 65536)

    def command(name: str) -> None:
        os.write(terminal, f"{name}\r".encode())
        read_prompt()

    terminal, device = pty.openpty()
    with open(terminal, "rb", 0), open(device, "rb", 0), rig.daemon(serial=os.ttyname(device)) as daemon:
        read_prompt()
        for _ in range(100):
            daemon.client.open()
        for name in ("status", "sessions"):
            samples = _repeat(partial(command, name), rig.size(9, 2))
            yield timing(
                f"console `{name}` with 100 sessions, to the next prompt", samples, note="with its pause"
            )
