"""Takes the benchmark's own daemon to all of its limits at once."""

import contextlib
import socket
import time

from llmuxd.protocol.client import Stream
from llmuxd.protocol.codec import encode_request
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.schemas import wide_schema


def fill_every_limit(daemon: OwnDaemon, rig: Rig) -> str:
    """Returns what was reached. Counts are filled before bytes, which would have the rest refused."""
    limits = daemon.hello["limits"]
    unread_answers = encode_request(0, "session.list", {}) * 64
    unfinished = encode_request(0, "tokenize", {"text": "x" * (limits["message_bytes"] - 64)})[:-1]
    with contextlib.ExitStack() as held:
        connections = [
            held.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(limits["connections"])
        ]
        for connection in connections:
            connection.connect(str(daemon.socket))
            connection.settimeout(0.02)
        for stream in _fill_sessions(daemon, rig):
            held.enter_context(stream)
        counts = daemon.client.status()
        for number, connection in enumerate(connections):
            with contextlib.suppress(OSError):  # refused, or no longer read
                connection.sendall(unread_answers if number % 4 == 0 else unfinished)
        time.sleep(rig.size(5, 1))
        buffered_mib = daemon.client.status()["memory"]["buffered_bytes"] >> 20
    return (
        f"{counts['sessions']['open']} sessions, {counts['sessions']['connections']} connections, "
        f"{counts['scheduler']['waiting']} turns waiting, {buffered_mib} MiB buffered"
    )


def _fill_sessions(daemon: OwnDaemon, rig: Rig) -> list[Stream]:
    """Every session there can be, with long histories and turns waiting, some under the largest schemas."""
    prose, limits = rig.prose("limits"), daemon.hello["limits"]
    sessions = []
    with contextlib.suppress(LlmuxdError):  # until it is refused
        while True:
            sessions.append(daemon.client.open(SYSTEM))
    text = prose.passage(daemon.hello["context"] // 2)
    for number, session in enumerate(sessions):
        with contextlib.suppress(LlmuxdError):
            session.append("user", f"{number} {text}")
    schemas = [wide_schema(f"field{number}", limits["schema_bytes"] * 9 // 10) for number in range(8)]
    return [
        session.stream(prose.question(), json_schema=schemas.pop() if schemas else None)
        for _ in range(limits["waiting_turns_per_session"] + 1)
        for session in sessions
    ]
