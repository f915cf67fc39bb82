"""A tour of llmuxd on a daemon of its own: python -m llmuxd.tools.demo [--model FILE]."""

import argparse
import asyncio
import contextlib
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

from llmuxd import AsyncClient, AsyncSession, Code, LlmuxdError, Reply
from llmuxd.daemon.common.escaping import harmless
from llmuxd.daemon.observe.console.formatting import COLUMNS, millis
from llmuxd.daemon.observe.console.views import memory_summary
from llmuxd.tools.ctl.children import daemon_command
from llmuxd.tools.ctl.exit_codes import Exit
from llmuxd.tools.ctl.output import BOLD, can_draw, paint

# By app: its system prompt and its question.
APPS = {
    "voice": (
        "You are a voice assistant. Answer briefly.",
        "Pixel the cat is three years old. Suggest a toy for her.",
    ),
    "camera": (
        "You turn notes into full sentences.",
        "Rewrite as a friendly message: parcel left at front door, 9:40.",
    ),
    "manual": ("You explain electronics simply.", "What does a watchdog timer do?"),
}
FOLLOW_UP = "How old is Pixel?"
URGENT = "What is the capital of France?"
# Model-written, as an app's author would list them. None marks remarks that need no action.
COMMANDS = {
    "photo": [
        "take a picture",
        "snap a photo of this",
        "get a shot of us",
        "photograph that",
        "take our photo",
    ],
    "zoom": ["zoom in", "zoom out a bit", "magnify it 4 times", "get closer", "set the zoom to 10"],
    "battery": ["how is the battery", "how much charge is left", "battery level", "is the power running low"],
    None: ["thanks", "never mind", "that looks lovely", "hello there"],
}
HEARD = ["Grab a pic of the dog", "Do I need to recharge?", "Thanks, that's all", "Who won the match?"]
FLASH_SCHEMA = {
    "type": "object",
    "properties": {"flash": {"enum": ["on", "off", "auto"]}},
    "required": ["flash"],
}
FLASH_COMMANDS = ["Turn the flash off.", "Make the flash purple."]
REPLY_TOKENS = 48
LONG_PROMPT_TOKENS = 1200
# A pool the size of a board's, whatever this machine could spare.
POOL_TOKENS = 2048


class DemoFailed(Exception):
    pass


def main() -> int:
    parser = argparse.ArgumentParser(
        description="Starts a daemon in a temporary directory and shows it at work."
    )
    parser.add_argument("--model", metavar="FILE", help="default: what `llmuxctl pull` fetched")
    parser.add_argument("--threads", metavar="N")
    options = [f"--{name}={value}" for name, value in vars(parser.parse_args()).items() if value]
    try:
        with _own_daemon([f"--kv-tokens={POOL_TOKENS}", *options]) as socket:
            asyncio.run(_tour(socket))
    except (DemoFailed, LlmuxdError) as error:
        print(f"the demo failed: {error}", file=sys.stderr)
        return Exit.FAILED
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    print("\nTo use it yourself, start `llmuxd`; then try `llmuxctl chat` and `llmuxctl top`.")
    return Exit.OK


@contextlib.contextmanager
def _own_daemon(options: list[str]) -> Iterator[Path]:
    # Not under TMPDIR, which may be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="llmuxd-demo-", dir="/tmp") as directory:
        socket, log = Path(directory, "socket"), Path(directory, "log")
        command = daemon_command(f"--socket={socket}", f"--state-dir={directory}/state", *options)
        print("Starting llmuxd: a few seconds here, up to a minute on a board.", flush=True)
        with log.open("wb") as log_file, subprocess.Popen(command, stderr=log_file) as daemon:
            try:
                while not socket.exists():
                    if daemon.poll() is not None:
                        raise DemoFailed(log.read_text().strip())
                    time.sleep(0.02)
                yield socket
            except LlmuxdError as error:
                raise DemoFailed(f"{error}\n{log.read_text().strip()}") from None
            finally:
                daemon.terminate()


async def _tour(socket: Path) -> None:
    async with contextlib.AsyncExitStack() as stack:
        # A connection for each app, as separate programs would have.
        clients = {app: await stack.enter_async_context(AsyncClient(socket)) for app in APPS}
        client = clients["manual"]
        hello = await client.hello()
        _say(f"{hello['model']} is serving after {(await client.status())['uptime_s']:.1f} s.")
        sessions = {app: await clients[app].open(system) for app, (system, _) in APPS.items()}
        await _stream_together(sessions)
        await _follow_up(sessions["voice"])
        num_tokens = min(LONG_PROMPT_TOKENS, hello["context"] * 2 // 3)
        await _overtake(
            await client.open(), await clients["voice"].open(), await _log(client, "pump", num_tokens)
        )
        await _abort(await client.open(), await _log(client, "valve", num_tokens))
        await _route(clients["camera"])
        await _doubt(clients["camera"])
        _heading("Memory, all of it in one process")
        _say(memory_summary((await client.status())["memory"]))


async def _stream_together(sessions: dict[str, AsyncSession]) -> None:
    _heading("1. Three apps stream at once")
    texts = dict.fromkeys(sessions, "")
    arrivals: list[str] = []
    live = can_draw(sys.stdout)

    async def stream(app: str) -> Reply:
        turn = sessions[app].stream(APPS[app][1], max_tokens=REPLY_TOKENS, temperature=0)
        async for piece in turn:
            texts[app] += piece
            arrivals.append(app[0])
            if live:
                _show_tails(texts)
        return turn.reply

    replies = await asyncio.gather(*map(stream, sessions))
    print(end="\x1b[J" if live else "")
    for app, reply in zip(sessions, replies, strict=True):
        _show_turn(app, APPS[app][1], reply)
    _say(f"The pieces in order of arrival, by app: {''.join(arrivals)[:36]}")


def _show_tails(texts: dict[str, str]) -> None:
    """A line for each app, with the cursor put back above them."""
    room = max(shutil.get_terminal_size().columns - 12, 1)
    lines = [
        f"\x1b[K   {app:8}{ascii(' '.join(text.split()))[1:-1][-room:]}\n" for app, text in texts.items()
    ]
    print("".join(lines), end=f"\x1b[{len(lines)}A", flush=True)


async def _follow_up(session: AsyncSession) -> None:
    _heading("2. A follow-up uses its history without reading it again")
    reply = await session.chat(FOLLOW_UP, max_tokens=REPLY_TOKENS, temperature=0)
    _show_turn("voice", FOLLOW_UP, reply)
    _say("{cached_tokens} of its {prompt_tokens} prompt tokens came from the cache.".format_map(reply.usage))


async def _overtake(background: AsyncSession, urgent: AsyncSession, log: str) -> None:
    _heading("3. An urgent turn overtakes a long prompt")
    _say("A background app has sent a long log to read, and then:")
    summary = await _start_reading(background, log)
    reply = await urgent.chat(URGENT, priority="interactive", max_tokens=12, temperature=0)
    _show_turn("voice", URGENT, reply)
    answered_at = time.monotonic()
    slow = await summary
    lead = millis((time.monotonic() - answered_at) * 1000)
    count, total = slow.usage["prompt_tokens"], millis(slow.timing["total_ms"])
    _say(f"The log, of {count} tokens, ended {lead} later ({total} in all).")


async def _abort(session: AsyncSession, log: str) -> None:
    _heading("4. An abort does not wait for the prompt")
    summary = await _start_reading(session, log)
    sent_at = time.monotonic()
    await session.abort()
    reply = await summary
    delay = millis((time.monotonic() - sent_at) * 1000)
    _say(f"Another long prompt ended as '{reply.finish}', {delay} after the abort.")
    _say(f"Messages left in its session's history: {len(await session.history())}.")


async def _route(client: AsyncClient) -> None:
    _heading("5. A few examples route commands, and other talk is left alone")
    commands = client.collection("commands")
    items = [{"text": text, "label": label} for label, texts in COMMANDS.items() for text in texts]
    try:
        count = await commands.put(items, model="minilm")
    except LlmuxdError as error:
        if error.code != Code.NOT_FOUND:
            raise
        _say("This needs an embedding model: llmuxctl pull --no-default minilm")
        return
    _say(f"The camera has given {count} examples to a small embedding model.")
    for text in HEARD:
        sent_at = time.monotonic()
        found = await commands.classify(text)
        delay = millis((time.monotonic() - sent_at) * 1000)
        _say(f"{text} -> {found.label or 'no action'} [score {found.confidence:.2f}; {delay}]")


async def _doubt(client: AsyncClient) -> None:
    _heading("6. A reply always fits its schema, and says how sure the model was")
    async with client.open("Turn the user's command into JSON.", json_schema=FLASH_SCHEMA) as session:
        for text in FLASH_COMMANDS:
            reply = await session.chat(text)
            _say(f"{text} -> {reply.text} [confidence {reply.confidence:.2f}]")
            await session.reset()


async def _start_reading(session: AsyncSession, log: str) -> asyncio.Task[Reply]:
    """Returns once the engine is part of the way through a background prompt."""
    under_way = asyncio.Event()

    async def read() -> Reply:
        turn = session.stream(
            log, priority="background", max_tokens=1, on_progress=lambda *_: under_way.set()
        )
        async for _ in turn:
            pass
        return turn.reply

    task = asyncio.create_task(read())
    task.add_done_callback(lambda _: under_way.set())
    await under_way.wait()
    return task


async def _log(client: AsyncClient, device: str, num_tokens: int) -> str:
    """About that many tokens, and for each device different ones, so that the cache cannot help."""
    line = device + " {0:03}: pressure normal, flow {0:03} litres a minute\n"
    num_lines = num_tokens // len(await client.tokenize(line.format(0)))
    return "".join(map(line.format, range(num_lines))) + "Summarise this log."


def _show_turn(app: str, question: str, reply: Reply) -> None:
    first, total = millis(reply.timing["first_token_ms"]), millis(reply.timing["total_ms"])
    _say(f"{app}: {question}")
    _say(reply.text + (" ..." if reply.finish == "length" else ""), indent=6)
    _say(f"[first text after {first}; {reply.usage['completion_tokens']} tokens in {total}]", indent=6)


def _heading(text: str) -> None:
    print(f"\n{paint(text, BOLD)}", flush=True)


def _say(text: str, indent: int = 3) -> None:
    margin = " " * indent
    print(
        textwrap.fill(
            harmless(" ".join(text.split())), COLUMNS, initial_indent=margin, subsequent_indent=margin
        ),
        flush=True,
    )


if __name__ == "__main__":
    sys.exit(main())
