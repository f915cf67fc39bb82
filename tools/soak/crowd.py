"""Runs greedy apps, each in a process of its own, since the daemon tells apps apart by pid.

They are forks of one small program, so that they share its memory. Each writes one line when it can get no
more, another if it sees a broken promise, and exits when its input closes.
"""

import asyncio
import contextlib
import gc
import json
import os
import sys
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from llmuxd.tools.soak.greedy import KINDS, GreedyApp
from llmuxd.tools.soak.link import Fault, Tally


@contextlib.asynccontextmanager
async def crowd(
    socket: Path, tally: Tally, seed: int, kinds: Sequence[str]
) -> AsyncIterator[asyncio.Future[list[str]]]:
    """Gives a future of what each process holds, which is done once all are full."""
    pipe = asyncio.subprocess.PIPE
    program = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", __name__, str(socket), str(seed), *kinds),
        stdin=pipe,
        stdout=pipe,
        start_new_session=True,  # Ctrl-C is for the driver, which then closes their input
    )
    assert program.stdin
    full: asyncio.Future[list[str]] = asyncio.get_running_loop().create_future()

    async def listen() -> None:
        assert program.stdout
        holdings = []
        async for line in program.stdout:
            kind, holding, fault = json.loads(line)
            if fault:
                tally.on_fault(Fault(f"the app with {kind}: {fault}"))
                continue
            holdings.append(holding)
            if len(holdings) == sum(KINDS[kind].processes for kind in kinds) and not full.done():
                full.set_result(holdings)
        if await program.wait():
            tally.on_fault(Fault(f"the greedy apps' program exited with status {program.returncode}"))

    listener = asyncio.ensure_future(listen())
    try:
        yield full
    finally:
        program.stdin.close()
        await listener


async def _be_greedy(socket: Path, seed: str, kind: str) -> None:
    has_reported = False

    def write(holding: str | None, fault: str | None) -> None:
        os.write(sys.stdout.fileno(), json.dumps([kind, holding, fault]).encode() + b"\n")

    def on_full(holding: str) -> None:
        nonlocal has_reported
        if not has_reported:
            has_reported = True
            write(holding, None)

    def on_fault(fault: Exception) -> None:
        write(None, str(fault)[:500] or repr(fault))
        os._exit(0)

    asyncio.get_running_loop().add_reader(sys.stdin, os._exit, 0)
    try:
        await GreedyApp(socket, Tally(on_fault), seed, on_full).run(KINDS[kind])
    except Exception as error:
        on_fault(error)


def _main(socket: str, seed: str, *kinds: str) -> int:
    gc.freeze()  # or each fork's collector would copy the pages that they share
    apps = [kind for kind in kinds for _ in range(KINDS[kind].processes)]
    for number, kind in enumerate(apps):
        if not os.fork():
            asyncio.run(_be_greedy(Path(socket), f"{seed}/{kind}/{number}", kind))
            os._exit(0)
    return sum(os.wait()[1] != 0 for _ in apps)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
