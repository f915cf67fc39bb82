"""Inputs many times the usual size."""

import time
from collections.abc import Iterator
from functools import partial

from llmuxd.protocol.limits import KIB, MIB
from llmuxd.tools.bench.results import Row, milliseconds, since_ms, timing
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.schemas import wide_schema


def long_history(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("history")
    with rig.daemon() as daemon:
        session = daemon.client.open(SYSTEM, priority="interactive")
        whole, outside = [], []
        for _ in range(rig.size(100, 20)):
            text, started = prose.passage(6), time.monotonic()
            reply = session.chat(text, max_tokens=1)
            whole.append(since_ms(started))
            outside.append(whole[-1] - reply.timing["prefill_ms"])
        for name, turns in (
            ("2 to 11", slice(1, 11)),
            (f"{len(whole) - 9} to {len(whole)}", slice(-10, None)),
        ):
            yield timing(f"turns {name} of one session", whole[turns])
            yield timing("the same, apart from reading the prompt", outside[turns])
        messages = session.history()
        resend = partial(
            daemon.client.generate, [*messages, {"role": "user", "text": "Go on."}], max_tokens=1
        )
        resend()
        yield timing(
            f"generate with those {len(messages)} messages, cached", [milliseconds(resend) for _ in range(5)]
        )
        text = prose.passage(rig.size(25_000, 2000))
        yield timing(
            f"tokenize {len(text) // KIB} KiB",
            [milliseconds(partial(daemon.count_tokens, text)) for _ in range(3)],
        )


def most_sessions(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("most sessions")
    with rig.daemon(sessions_per_client=256) as daemon:
        chats = [daemon.converse(SYSTEM) for _ in range(rig.size(256, 20))]
        turns = [chat.say(prose.passage(8), 1).first_text_ms for chat in chats]
        yield timing(f"first text in the first 10 of {len(chats)} sessions", turns[:10])
        yield timing("first text in the last 10", turns[-10:])
        for name, call in (("session.list", daemon.client.sessions), ("status", daemon.client.status)):
            yield timing(f"{name} with {len(chats)} sessions", [milliseconds(call) for _ in range(20)])


def large_schema(rig: Rig) -> Iterator[Row]:
    with rig.daemon() as daemon:
        daemon.ask(SYSTEM, "Reply in JSON.", 8, wide_schema("warm", KIB))
        for size in (3 * KIB, 30 * KIB):
            schemas = [wide_schema(f"field{number}", size) for number in range(rig.repeat)]
            for state in ("new", "seen before"):
                samples = [daemon.ask(SYSTEM, "Reply in JSON.", 8, schema) for schema in schemas]
                yield timing(f"8 tokens under a {size // KIB} KiB schema, {state}", samples)


def full_disk_cache(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("full disk")
    with rig.daemon(kv_disk_bytes=16 * MIB) as daemon:
        kv = daemon.client.status()["kv"]
        # Enough to fill the pool, and then the disk tier twice over.
        count = rig.size(kv["total_blocks"] * kv["block_tokens"] // 300 + 8, 4)
        samples = [daemon.converse(SYSTEM).say(prose.passage(300), 1).first_text_ms for _ in range(count)]
        kv = daemon.client.status()["kv"]
    yield timing("first text after 300 new tokens, with an empty pool", samples[:3])
    note = f"{kv['evicted_blocks']} blocks evicted, {kv['disk_bytes'] / MIB:.0f} of 16 MiB on disk"
    yield timing("the same, with the pool and the disk cache full", samples[-3:], note=note)
