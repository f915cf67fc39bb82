"""python -m llmuxd.tools.bench.real_schemas FILE [--model GGUF]: counts refusals and invalid replies.

FILE holds a JSON object on each line, with a `name` and a `schema`, and may be gzipped. Replies are judged by
`jsonschema` under each schema's own draft. Install `jsonschema[format-nongpl]` to have every format checked.
"""

import argparse
import gzip
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped, unused-ignore]
import referencing

from llmuxd.daemon.decoding.structured.cache import GrammarCache
from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB, Limits
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.random_walk import random_text
from llmuxd.tools.bench.schemas import Schema

_PROMPT = "Write one short example of JSON that follows this schema:\n"
_MAX_SHOWN_CHARACTERS = 1500


@dataclass
class Tally:
    refused: dict[str, str] = field(default_factory=dict)
    invalid: list[str] = field(default_factory=list)
    num_replies: int = 0
    num_unfinished: int = 0
    num_unjudged: int = 0


def read_schemas(path: Path) -> dict[str, Schema]:
    data = path.read_bytes()
    lines = (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()
    return {entry["name"]: entry["schema"] for entry in map(json.loads, filter(None, lines))}


def complaint(schema: Schema, text: str) -> str | None:
    """Why the text is not valid, if it is not."""
    kind = jsonschema.validators.validator_for(schema)
    if "$schema" not in schema:
        schema = _with_nullable_spelled_out(schema)
    # An empty registry keeps the validator from fetching what a schema refers to.
    validator = kind(schema, format_checker=kind.FORMAT_CHECKER, registry=referencing.Registry())
    error = next(validator.iter_errors(json.loads(text)), None)
    return error and f"{error.json_path}: {error.message[:200]}"


def _with_nullable_spelled_out(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_nullable_spelled_out, value))
    if not isinstance(value, dict):
        return value
    schema = {key: _with_nullable_spelled_out(each) for key, each in value.items()}
    return {"anyOf": [schema, {"type": "null"}]} if value.get("nullable") is True else schema


def judge(schemas: Mapping[str, Schema], replies: Callable[[Schema], Iterator[str | None]]) -> Tally:
    """`replies` gives None for one that was cut short."""
    tally = Tally()
    for name, schema in schemas.items():
        try:
            texts = list(replies(schema))
        except LlmuxdError as error:
            tally.refused[name] = str(error)
            continue
        tally.num_replies += len(texts)
        tally.num_unfinished += texts.count(None)
        for text in filter(None, texts):
            try:
                if reason := complaint(schema, text):
                    tally.invalid.append(f"{name}: {reason}")
            except json.JSONDecodeError as error:
                tally.invalid.append(f"{name}: {error}")
            except Exception:  # The validator fails in many ways on a schema that it cannot read.
                tally.num_unjudged += 1
    return tally


def walks(schema: Schema, count: int, seed: int) -> Iterator[str | None]:
    grammar, rng = GrammarCache(2 * MIB, Limits()).for_schema(schema), random.Random(seed)
    return (random_text(grammar, rng, schema=schema) for _ in range(count))


def model_reply(client: Client, schema: Schema, max_tokens: int) -> Iterator[str | None]:
    with client.open() as session:
        prompt = _PROMPT + json.dumps(schema, separators=(",", ":"))[:_MAX_SHOWN_CHARACTERS]
        reply = session.chat(prompt, json_schema=schema, max_tokens=max_tokens)
    yield reply.text if reply.finish == "stop" else None


def _report(title: str, tally: Tally, num_schemas: int) -> None:
    print(f"{title}: {len(tally.refused)} of {num_schemas} refused ({len(tally.refused) / num_schemas:.1%})")
    for name, cause in tally.refused.items():
        print(f"  {name}: {cause}")
    print(f"{title}: {len(tally.invalid)} of {tally.num_replies} replies invalid", end=" ")
    print(f"({tally.num_unfinished} cut short, {tally.num_unjudged} that the validator could not judge)")
    for line in tally.invalid:
        print(f"  {line}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m llmuxd.tools.bench.real_schemas", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--walks", type=int, default=20, help="random texts for each schema")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="use only one schema in so many")
    parser.add_argument("--model", help="a GGUF file: also ask a daemon of our own for one reply to each")
    parser.add_argument("--threads", type=int, default=1, help="for the daemon")
    parser.add_argument("--max-tokens", type=int, default=400)
    options = parser.parse_args(arguments)
    schemas = dict(list(read_schemas(options.file).items())[:: options.every])
    tallies = [judge(schemas, lambda schema: walks(schema, options.walks, options.seed))]
    _report("random walks", tallies[0], len(schemas))
    if options.model:
        settings = {"model": options.model, "threads": options.threads}
        try:
            with tempfile.TemporaryDirectory() as work, OwnDaemon(Path(work), settings) as daemon:
                tallies.append(
                    judge(schemas, lambda each: model_reply(daemon.client, each, options.max_tokens))
                )
        except BenchError as error:
            sys.exit(str(error))
        _report("model", tallies[1], len(schemas))
    sys.exit(any(tally.invalid for tally in tallies))


if __name__ == "__main__":
    main()
