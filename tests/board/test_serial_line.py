import asyncio
import contextlib
import os
import termios

import pytest

from llmuxd.board.serial_line import MAX_UNSENT_BYTES, keep_serving
from support.terminal import Terminal


@contextlib.asynccontextmanager
async def serving(device, serve):
    task = asyncio.create_task(keep_serving(str(device), 9600, serve))
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


async def shout(line):
    line.write(b"ready")
    while True:
        line.write((await line.read()).upper())


def expect(terminal, wanted):
    return asyncio.to_thread(terminal.expect, wanted)


def test_the_port_is_raw_while_in_use_and_restored_afterwards():
    async def scenario(terminal):
        async with serving(terminal.device, shout):
            await expect(terminal, b"ready")
            assert termios.tcgetattr(terminal.slave)[4] == termios.B9600
            terminal.send(b"a\r\x03\x13\x04z")
            assert await expect(terminal, b"Z") == b"A\r\x03\x13\x04Z"

    with Terminal() as terminal:
        before = termios.tcgetattr(terminal.slave)
        asyncio.run(scenario(terminal))
        assert termios.tcgetattr(terminal.slave) == before


def test_a_stalled_line_keeps_a_bounded_amount_of_the_newest_output():
    flooded = asyncio.Event()

    async def flood(line):
        for _ in range(1000):
            line.write(b"x" * 10_000)
            await asyncio.sleep(0)
        line.write(b"newest")
        assert line.backed_up
        flooded.set()
        await line.read()

    async def scenario(terminal):
        async with serving(terminal.device, flood):
            await asyncio.wait_for(flooded.wait(), 60)
            # The kernel's own buffer holds up to as much again.
            assert len(await expect(terminal, b"newest")) < 3 * MAX_UNSENT_BYTES

    with Terminal() as terminal:
        asyncio.run(scenario(terminal))


def test_it_follows_a_port_that_comes_and_goes_and_leaks_no_descriptor(tmp_path):
    link = tmp_path / "port"

    async def scenario():
        before = len(os.listdir("/proc/self/fd"))
        async with serving(link, shout):
            await asyncio.sleep(0)
            for _ in range(2):
                with Terminal() as terminal:
                    link.symlink_to(terminal.device)
                    await expect(terminal, b"ready")
                    terminal.send(b"hello")
                    await expect(terminal, b"HELLO")
                    link.unlink()
        assert len(os.listdir("/proc/self/fd")) == before

    asyncio.run(scenario())


@pytest.mark.parametrize("kind", ["missing", "file"])
def test_what_is_no_port_is_reported_once_and_left_alone(tmp_path, caplog, kind):
    path = tmp_path / "port"
    if kind == "file":
        path.write_text("precious")

    async def scenario():
        async with serving(path, shout):
            await asyncio.sleep(0.4)

    asyncio.run(scenario())
    assert [str(path) in message for message in caplog.messages] == [True]
    assert [file.read_text() for file in tmp_path.iterdir()] == (["precious"] if kind == "file" else [])
