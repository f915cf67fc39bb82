"""A diagnostics prompt on a serial port. It shows figures, never a conversation's text."""

import asyncio
import logging
import textwrap
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from llmuxd.board.serial_line import SerialLine, keep_serving
from llmuxd.daemon.common.escaping import as_ascii
from llmuxd.daemon.observe.console.commands import COMMANDS, session_id
from llmuxd.daemon.observe.console.formatting import COLUMNS, table
from llmuxd.daemon.observe.console.line_editor import PROMPT, Line, LineEditor
from llmuxd.protocol.errors import LlmuxdError

log = logging.getLogger(__name__)

Call = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]

WATCH_INTERVAL_S = 2.0
# After each command, so that a script which floods the line with them cannot occupy the loop.
COMMAND_PAUSE_S = 0.05


class SerialConsole:
    def __init__(self, device: str, baud: int, allow_control: bool, call: Call) -> None:
        self._device = device
        self._baud = baud
        self._allow_control = allow_control
        self._call = call
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = asyncio.create_task(keep_serving(self._device, self._baud, self._serve))

    def close(self) -> None:
        """The port is given back on the loop's next pass."""
        if self._task:
            self._task.cancel()

    async def _serve(self, port: SerialLine) -> None:
        editor = LineEditor()
        port.write(encode_lines(["", "llmuxd diagnostics; type 'help'"]) + PROMPT)
        while True:
            for byte in await port.read():
                echo, line = editor.feed(byte)
                port.write(echo)
                if line:
                    await self._obey(port, line)
                    port.write(PROMPT)

    async def _obey(self, port: SerialLine, line: Line) -> None:
        words = line.text.lower().split()
        if line.too_long:
            port.write(encode_lines(["the line is too long"]))
        elif words[:1] == ["watch"]:
            await self._watch(port, words[1:] or ["status"])
        elif words:
            port.write(encode_lines(await self.answer(words)))
            if words[0] in COMMANDS:
                await asyncio.sleep(COMMAND_PAUSE_S)

    async def _watch(self, port: SerialLine, words: list[str]) -> None:
        names = [name for name, command in COMMANDS.items() if not command.controls]
        if len(words) > 1 or words[0] not in names:
            port.write(encode_lines([f"watch takes one of: {', '.join(names)}"]))
            return
        port.write(encode_lines(["press any key to stop"]))
        port.write(encode_lines(await self.answer(words)))
        key = asyncio.ensure_future(_key_press(port))
        try:
            while not (await asyncio.wait([key], timeout=WATCH_INTERVAL_S))[0]:
                # A slow or stalled line gets fewer reports, not old ones.
                if not port.backed_up:
                    port.write(encode_lines(["", *await self.answer(words)]))
            key.result()
        finally:
            key.cancel()
            # It must have stopped watching the descriptor before the port can close.
            await asyncio.wait([key])

    async def answer(self, words: list[str]) -> list[str]:
        name, *arguments = words
        if name in ("help", "?"):
            return self._help()
        command = COMMANDS.get(name)
        if command is None:
            return ["unknown command; type 'help'"]
        if command.controls and not self._allow_control:
            return [f"{name} is turned off here; set serial_control = yes to allow it"]
        if len(arguments) != int(command.takes_session):
            return [f"usage: {_usage(name)}"]
        try:
            params = {"session": session_id(arguments[0])} if command.takes_session else {}
            return command.report(await self._call(command.method, params))
        except LlmuxdError as error:
            return [str(error)]
        except Exception:
            # The console matters most when something is already wrong, so it outlives a failed report.
            log.exception("the console's %s command failed", name)
            return ["internal error; see the daemon's log"]

    def _help(self) -> list[str]:
        off = "" if self._allow_control else " (turned off)"
        rows = [
            (_usage(name), command.summary + (off if command.controls else ""))
            for name, command in COMMANDS.items()
        ]
        watch = f"repeat a report every {WATCH_INTERVAL_S:.0f} s, until a key is pressed"
        return table([*rows, ("watch [REPORT]", watch), ("help", "this list")])


def _usage(name: str) -> str:
    return f"{name} ID" if COMMANDS[name].takes_session else name


async def _key_press(port: SerialLine) -> None:
    # A lone LF may be the late half of the CRLF that started the watch.
    if await port.read() == b"\n":
        await port.read()


def encode_lines(lines: Iterable[str]) -> bytes:
    """Printable ASCII in at most 80 columns, whatever the lines hold."""
    rows = []
    for line in lines:
        plain = as_ascii(line)
        rows += [plain] if len(plain) <= COLUMNS else textwrap.wrap(plain, COLUMNS, subsequent_indent="    ")
    return "".join(f"{row}\r\n" for row in rows).encode()
