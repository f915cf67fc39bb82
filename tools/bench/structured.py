"""Choices and JSON replies."""

import importlib.util
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from llmuxd.protocol.client import Session
from llmuxd.tools.bench.process import Skipped
from llmuxd.tools.bench.responsiveness import first_text
from llmuxd.tools.bench.results import Row, median, milliseconds
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.schemas import Schema, random_schema

_OPTIONS = ["lighting", "heating", "security", "music", "weather", "shopping", "timer", "other"]


def choose(rig: Rig) -> Iterator[Row]:
    yield from _choose_against_chat(rig)
    yield from _choose_with_examples(rig)


def _choose_against_chat(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("choose")
    ratios = []
    with rig.daemon() as daemon:
        first_text(daemon, "W", prose.question())
        session = daemon.client.open(SYSTEM, priority="interactive")
        for _ in range(rig.size(15, 3)):
            question = prose.question()
            chat_ms = first_text(daemon, "A", question)
            ratios.append(milliseconds(partial(session.choose, f"B: {question}", _OPTIONS)) / chat_ms)
    yield Row("choose among 8 options, over a chat's first text", median(ratios), "x", ratios, at_most=1.5)


def _choose_with_examples(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("examples")
    labels = [f"{label} {action}" for label in _OPTIONS for action in ("on", "off", "up", "down")]
    ratios, extra_tokens = [], []
    with rig.daemon() as daemon:
        client = daemon.client
        plain, taught = (client.open(SYSTEM, priority="interactive") for _ in range(2))
        for _ in range(rig.size(30, 4)):
            taught.append("user", prose.question())
            taught.append("assistant", prose.random.choice(labels))

        def measure(session: Session, question: str) -> tuple[float, int]:
            before = client.status()["scheduler"]["prompt_tokens"]
            elapsed = milliseconds(partial(session.choose, question, labels))
            return elapsed, client.status()["scheduler"]["prompt_tokens"] - before

        # The first round, which is not counted, reads the examples.
        for index in range(1 + rig.size(15, 3)):
            question = f"{index}: {prose.question()}"
            (plain_ms, plain_tokens), (taught_ms, taught_tokens) = (
                measure(each, question) for each in (plain, taught)
            )
            if index:
                ratios.append(taught_ms / plain_ms)
                extra_tokens.append(taught_tokens - plain_tokens)
    yield Row(
        "choose among 32 options with 30 appended examples, over none",
        median(ratios),
        "x",
        ratios,
        at_most=1.5,
    )
    yield Row("the same: most tokens that the examples added to a call", max(extra_tokens), "", at_most=0)


def free_string(rig: Rig) -> Iterator[Row]:
    # The least length only keeps the model from closing the string before there is a rate to measure.
    schema = {"type": "string", "minLength": 200}
    shares = []
    with rig.daemon(speculate=False) as daemon:
        for _ in range(rig.repeat):
            for constraint in (None, schema):
                daemon.ask(SYSTEM, "Tell me a long story about a lighthouse.", rig.size(64, 16), constraint)
            shares.append(daemon.turns[-1].decode_rate / daemon.turns[-2].decode_rate * 100)
    yield Row(
        "decode rate inside a JSON string, of the unconstrained", median(shares), "%", shares, at_least=90
    )


def validity(rig: Rig) -> Iterator[Row]:
    if not importlib.util.find_spec("jsonschema"):
        raise Skipped("it needs the jsonschema package")
    validator = importlib.import_module("jsonschema").Draft202012Validator
    rng = rig.prose("validity").random
    schemas = [random_schema(rng) for _ in range(rig.size(1000, 16))]
    with rig.daemon() as daemon, ThreadPoolExecutor(8) as pool:

        def is_valid(seed: int, schema: Schema) -> bool:
            messages = [{"role": "user", "text": "Reply in JSON."}]
            reply = daemon.client.generate(messages, json_schema=schema, temperature=0.8, seed=seed)
            try:
                return reply.finish == "stop" and validator(schema).is_valid(json.loads(reply.text))
            except ValueError:
                return False

        valid = sum(pool.map(is_valid, range(len(schemas)), schemas))
    yield Row(f"valid replies, over {len(schemas):,} generated schemas", valid, "", at_least=len(schemas))
