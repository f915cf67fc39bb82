"""Extracting slots with a tuned adapter on a small model."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.alternation import Rival, alternate, fastest, speed_up
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.peers import SETTINGS, LlamaServer, running, with_speculation
from llmuxd.tools.bench.results import Row
from llmuxd.tools.bench.rig import Rig
from llmuxd.tools.evaluation.example_file import Example
from llmuxd.tools.evaluation.task import compact

type Schema = dict[str, Any]

_PROMPT_EXAMPLES = 8
_MAX_REPLY_TOKENS = 128
_SMALL_BUDGET = 190 * MIB


@contextlib.contextmanager
def _adapted(rig: Rig, base: Path, adapter: Path, **options: object) -> Iterator[OwnDaemon]:
    with tempfile.TemporaryDirectory(dir=rig.work) as store:
        Path(store, "adapter.gguf").symlink_to(adapter)
        with rig.daemon(model=base, model_dir=store, **options) as daemon:
            yield daemon


def _tuned_call(daemon: OwnDaemon, base: Path, schema: Schema, replies: dict[str, str]) -> Rival[str]:
    session = daemon.client.open(model=base.stem, adapter="adapter")

    def call(text: str) -> None:
        replies[text] = session.chat(
            text, json_schema=schema, max_tokens=_MAX_REPLY_TOKENS, temperature=0
        ).text
        session.reset()

    return call


def _prompted_call(
    server: LlamaServer, schema: Schema, examples: list[Example], replies: dict[str, str]
) -> Rival[str]:
    """The server keeps all but the last message in its cache."""

    def call(text: str) -> None:
        conversation = server.converse("Extract the details of the user's request as JSON.")
        for example in examples[:_PROMPT_EXAMPLES]:
            conversation.assume(example.text, compact(example.answer))
        replies[text] = conversation.say(text, _MAX_REPLY_TOKENS, schema).text

    return call


def _right(replies: dict[str, str], cases: list[Example]) -> int:
    right = 0
    for case in cases:
        with contextlib.suppress(ValueError):  # it was cut short
            right += json.loads(replies[case.text]) == case.answer
    return right


def against_prompting(
    rig: Rig,
    base: Path,
    adapter: Path,
    peer: Path,
    schema: Schema,
    examples: list[Example],
    cases: list[Example],
) -> Iterator[Row]:
    # One caller needs one slot. Answers quote the request, so speculation may help.
    settings = [setting for setting in SETTINGS if setting.slots == 1]
    settings = [*settings, with_speculation(settings)[0]][: rig.size(3, 1)]
    cases = cases[: rig.size(31, 3)]
    our_replies: dict[str, str] = {}
    their_replies: dict[str, str] = {}
    with contextlib.ExitStack() as stack:
        ours = _tuned_call(stack.enter_context(_adapted(rig, base, adapter)), base, schema, our_replies)
        servers = [stack.enter_context(running(LlamaServer(peer, rig, setting))) for setting in settings]
        rivals = {each.settings: _prompted_call(each, schema, examples, their_replies) for each in servers}
        best = fastest(rivals, [each.text for each in examples[-rig.size(7, 2) :]])
        times = alternate([ours, rivals[best]], [case.text for case in cases])
    note = (
        f"{_right(our_replies, cases)} against {_right(their_replies, cases)} of {len(cases)} exactly right; "
        f"the best of {len(rivals)} settings was `{best}`"
    )
    title = f"a tuned call on {base.stem}, over llama-server prompting {rig.model.stem} with eight examples"
    yield speed_up(title, times[0], times[1], 2, note)


def small_budget(rig: Rig, base: Path, adapter: Path, schema: Schema, cases: list[Example]) -> Iterator[Row]:
    calls = rig.size(50, 2)
    with _adapted(rig, base, adapter, memory=_SMALL_BUDGET) as daemon:
        call = _tuned_call(daemon, base, schema, {})
        for case in itertools.islice(itertools.cycle(cases), calls):
            call(case.text)
        peak = daemon.peak_bytes()
    title = f"peak memory of the daemon with {base.stem} and an adapter"
    yield Row(title, peak / MIB, "MiB", at_most=_SMALL_BUDGET / MIB, note=f"after {calls} calls")
