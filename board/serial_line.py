"""A serial port on the asyncio loop that never blocks it, whatever the far end does."""

import asyncio
import contextlib
import logging
import os
import termios
from collections.abc import Awaitable, Callable, Iterator

import serial

log = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 64 * 1024
# Input is taken at about 115200 baud at most, so that noise on a fast line cannot occupy the loop.
READ_BYTES = 256
READ_PAUSE_S = 0.02
FIRST_RETRY_S = 0.25
LAST_RETRY_S = 4.0


class SerialLine:
    """An open port. pyserial only configures it: its own `write` spins or blocks on a stalled line."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    async def read(self) -> bytes:
        """Waits for input. Raises OSError when the line is gone."""
        while True:
            await asyncio.sleep(READ_PAUSE_S)
            readable = asyncio.Event()
            self._loop.add_reader(self._descriptor, readable.set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(self._descriptor)
            # Another reader of the port, such as a getty, may have taken the bytes first.
            with contextlib.suppress(BlockingIOError):
                if data := os.read(self._descriptor, READ_BYTES):
                    return data
                raise ConnectionResetError("the line hung up")

    def write(self, data: bytes) -> None:
        """On a stalled line the oldest output is dropped, so that the latest answer is there afterwards."""
        if data and not self._unsent:
            self._loop.add_writer(self._descriptor, self._send)
        self._unsent += data
        del self._unsent[:-MAX_UNSENT_BYTES]

    def discard_output(self) -> None:
        self._unsent.clear()
        self._loop.remove_writer(self._descriptor)

    def _send(self) -> None:
        try:
            del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            return
        except OSError:
            # `read` reports the hang-up.
            self._unsent.clear()
        if not self._unsent:
            self.discard_output()


async def keep_serving(device: str, baud: int, serve: Callable[[SerialLine], Awaitable[None]]) -> None:
    """Runs `serve` on the port until cancelled, opening it again whenever it goes away."""
    retry_s = FIRST_RETRY_S
    clock = asyncio.get_running_loop().time
    reported = None
    while True:
        opened_at = clock()
        try:
            with _open_line(device, baud) as line:
                await serve(line)
        # termios.error is not an OSError, and pyserial raises ValueError for a rate that the port refuses.
        except (OSError, termios.error, ValueError) as error:
            if clock() - opened_at > LAST_RETRY_S:
                retry_s, reported = FIRST_RETRY_S, None
            if str(error) != reported:
                log.warning("serial port %s is unavailable, and will be tried again: %s", device, error)
            reported = str(error)
        await asyncio.sleep(retry_s)
        retry_s = min(retry_s * 2, LAST_RETRY_S)


@contextlib.contextmanager
def _open_line(device: str, baud: int) -> Iterator[SerialLine]:
    with contextlib.ExitStack() as undo:
        # Opened by us as well, to learn the settings that pyserial overwrites and does not restore.
        descriptor = os.open(device, os.O_RDWR | os.O_NOCTTY | os.O_NONBLOCK)
        undo.callback(os.close, descriptor)
        settings = termios.tcgetattr(descriptor)
        # An inter-byte timeout sets VMIN to 1, so that an empty read can only mean a hang-up.
        undo.enter_context(serial.Serial(device, baud, exclusive=True, inter_byte_timeout=0))
        line = SerialLine(descriptor)
        try:
            yield line
        finally:
            line.discard_output()
            with contextlib.suppress(termios.error):
                # Closing a port waits up to 30 s for output that a stalled line will never take.
                termios.tcflush(descriptor, termios.TCOFLUSH)
                termios.tcsetattr(descriptor, termios.TCSANOW, settings)
