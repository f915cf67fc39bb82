"""Takes the benchmark's own daemon to all of its limits at once."""

import contextlib
import socket
import time

from llmuxd.protocol.codec import encode_request
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.schemas import wide_schema


def fill_every_limit(daemon: OwnDaemon, rig: Rig) -> str:
    """Long histories, waiting turns with large schemas, unread output and unfinished messages."""
    prose, client, limits = rig.prose("limits"), daemon.client, daemon.hello["limits"]
    sessions, streams = [], []
    with contextlib.suppress(LlmuxdError):  # until it is refused
        while True:
            sessions.append(client.open(SYSTEM))
    text = prose.passage(daemon.hello["context"] // 2)
    for number, session in enumerate(sessions[: rig.size(len(sessions), 8)]):
        with contextlib.suppress(LlmuxdError):
            session.append("user", f"{number} {text}")
        for _ in range(limits["waiting_turns_per_session"] + 1):
            schema = wide_schema(f"field{number % 16}", limits["schema_bytes"] * 9 // 10)
            streams.append(session.stream(prose.question(), json_schema=schema))

    unread_answers = encode_request(0, "session.list", {}) * 64
    unfinished = encode_request(0, "tokenize", {"text": "x" * (limits["message_bytes"] - 64)})[:-1]
    with contextlib.ExitStack() as connections:
        for number in range(limits["connections"]):
            connection = connections.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(0.02)
            with contextlib.suppress(OSError):  # refused, or no longer read
                connection.connect(str(daemon.socket))
                connection.sendall(unread_answers if number % 4 == 0 else unfinished)
        time.sleep(rig.size(5, 1))
        # The connection was there first, so it is still served.
        status = client.status()
    counts, buffered_mib = status["sessions"], status["memory"]["buffered_bytes"] >> 20
    return (
        f"{counts['open']} sessions, {counts['connections']} connections, "
        f"{status['scheduler']['waiting']} turns waiting, {buffered_mib} MiB buffered"
    )
