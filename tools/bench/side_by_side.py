"""The workloads that every contender runs. Each reads the same seeded text and is given the same pauses."""

import json
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from llmuxd.tools.bench.contender import Contender
from llmuxd.tools.bench.prose import QUOTING_TASKS
from llmuxd.tools.bench.race import Measure, Race
from llmuxd.tools.bench.results import p95, since_ms
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.schemas import object_schema

Rounds = Iterator[Sequence[float]]

FOLLOW_UPS = 64
LONG_PROMPT_TOKENS = 1200
STORY_REQUEST = "Now write a long story about one of these people."

COMMAND_SCHEMA = object_schema(
    {
        "device": {"enum": ["light", "fan", "heater", "blinds"]},
        "room": {"enum": ["kitchen", "bedroom", "office", "garage"]},
        "action": {"enum": ["on", "off", "raise", "lower"]},
        "urgent": {"type": "boolean"},
    }
)
_COMMANDS = [
    "Turn the kitchen light on.",
    "Switch off the garage heater now!",
    "Please lower the office blinds.",
    "Bedroom fan on, quickly.",
    "Could you raise the kitchen blinds?",
    "Kill the light in the office.",
    "It is cold in the bedroom.",
    "Stop the garage fan at once.",
    "I need light in the garage.",
    "Shut the bedroom blinds.",
    "Heater off in the office, please.",
    "Get the kitchen fan going.",
]


def conversations(server: Contender, rig: Rig) -> Rounds:
    prose = rig.prose("conversations")
    systems = [prose.passage(150) for _ in range(3)]
    chats = [server.converse(systems[number % 3]) for number in range(rig.size(32, 4))]
    for number, chat in enumerate(chats):
        text = prose.passage(rig.size(370, 40))
        if len(chats) - number <= server.conversations_kept:
            chat.say(text, 2)
        else:
            chat.assume(text)
    server.turns.clear()
    order = chats * 2
    prose.random.shuffle(order)
    for chat in order:
        turn = chat.say(prose.question(), 12)
        yield turn.first_text_ms, turn.ms_for(12) / 1000


def _time_for_all(seconds: Sequence[float]) -> float:
    return statistics.fmean(seconds) * FOLLOW_UPS


def _beside_a_long_prompt(server: Contender, rig: Rig, cancel_first: bool) -> Rounds:
    prose = rig.prose("long prompt")
    server.ask(SYSTEM, "Hello.", 1)
    server.turns.clear()
    for number in range(rig.repeat):
        urgent = server.converse(SYSTEM, "normal" if cancel_first else "interactive")
        long = server.converse(SYSTEM, "normal" if cancel_first else "background")
        cancel = long.begin(prose.passage(rig.size(LONG_PROMPT_TOKENS, 400)))
        # At a different point of a batch in each round.
        time.sleep(rig.seconds_to_read(110 + 47 * (number % 4)))
        started = time.monotonic()
        if cancel_first:
            cancel()
        cancelling_ms = since_ms(started)
        first_text_ms = cancelling_ms + urgent.say(prose.question(), 2).first_text_ms
        if not cancel_first:
            cancel()
        urgent.close()
        long.close()
        yield (first_text_ms,)
        # A server that is still working on the cancelled turn finishes before the next round.
        server.ask(SYSTEM, "Hello.", 1)
        server.turns.pop()


def urgent_turn(server: Contender, rig: Rig) -> Rounds:
    return _beside_a_long_prompt(server, rig, cancel_first=False)


def after_cancel(server: Contender, rig: Rig) -> Rounds:
    return _beside_a_long_prompt(server, rig, cancel_first=True)


def after_restart(server: Contender, rig: Rig) -> Rounds:
    prose = rig.prose("restart")
    chat = server.converse(SYSTEM, name="diary")
    history = prose.passage(rig.size(980, 200))
    if server.survives_restart:
        chat.say(history, 2)
        server.turns.clear()
    else:
        chat.assume(history)
    for _ in range(rig.repeat):
        server.restart()
        started = time.monotonic()
        if server.survives_restart:
            chat = server.converse(SYSTEM, name="diary")
        opening_ms = since_ms(started)
        yield (opening_ms + chat.say(prose.question(), 2).first_text_ms,)


def command_to_json(server: Contender, rig: Rig) -> Rounds:
    system = f"Turn each home command into JSON that follows this schema: {json.dumps(COMMAND_SCHEMA)}"
    server.ask(system, "Office fan off.", 96, COMMAND_SCHEMA)
    server.turns.clear()
    for command in _COMMANDS[: rig.size(len(_COMMANDS), 3)]:
        yield (1000 / server.ask(system, command, 96, COMMAND_SCHEMA),)


def burst(server: Contender, rig: Rig) -> Rounds:
    prose = rig.prose("burst")
    for _ in range(rig.repeat):
        system = prose.passage(rig.size(400, 100))
        questions = [prose.question() for _ in range(8)]
        with ThreadPoolExecutor(len(questions)) as pool:
            started = time.monotonic()
            for call in [pool.submit(server.ask, system, question, 16) for question in questions]:
                call.result()
            seconds = time.monotonic() - started
        yield (seconds,)


def one_stream(server: Contender, rig: Rig) -> Rounds:
    prose = rig.prose("one stream")
    for _ in range(rig.repeat):
        server.ask(prose.passage(rig.size(500, 130)), STORY_REQUEST, rig.size(64, 16))
        yield server.turns[-1].prompt_rate, server.turns[-1].decode_rate


def quoting(server: Contender, rig: Rig) -> Rounds:
    # Each task once: a second time, a server that remembers n-grams would know the whole answer.
    for task in QUOTING_TASKS[: rig.size(len(QUOTING_TASKS), 1)]:
        server.ask(SYSTEM, task, rig.size(96, 40))
        yield (server.turns[-1].decode_rate,)


_CONVERSATIONS = "32 conversations of 550 tokens, follow-ups in random order"
RACES = {
    "conversations": Race(
        conversations,
        [
            Measure(f"{_CONVERSATIONS}: p95 first text", "ms", 6, 10, p95),
            Measure(
                f"32 conversations: time for all {FOLLOW_UPS} follow-ups of 12 tokens",
                "s",
                3,
                4,
                _time_for_all,
            ),
        ],
        screening_rounds=12,
    ),
    "urgent": Race(
        urgent_turn, [Measure("urgent turn during a 1,200-token prompt: first text", "ms", 20, 60)]
    ),
    "cancel": Race(
        after_cancel, [Measure("short turn after cancelling a long prompt: first text", "ms", 10, 25)]
    ),
    "restart": Race(
        after_restart, [Measure("follow-up on 1,000 tokens after a restart: first text", "ms", 8, 15)]
    ),
    "json": Race(
        command_to_json, [Measure("command to four-field JSON", "calls/s", 3, 4)], screening_rounds=3
    ),
    "burst": Race(
        burst, [Measure("8 new chats on one cold 400-token system prompt: time for all", "s", 1.3, 2)]
    ),
    "stream": Race(
        one_stream,
        [
            Measure("one stream, nothing to reuse: prompt rate", "tokens/s", 0.97, 1.1),
            Measure("one stream, nothing to reuse: decode rate", "tokens/s", 0.97, 1.1),
        ],
    ),
    "quoting": Race(quoting, [Measure("a reply that quotes its prompt: decode rate", "tokens/s", 0.97, 2)]),
}
