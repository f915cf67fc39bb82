"""Scores a model with and without its new adapter, as an app would meet them: through a daemon."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from llmuxd.protocol.client import Client
from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.ctl.exit_codes import failure
from llmuxd.tools.evaluation.evaluate import evaluate, labels_of
from llmuxd.tools.evaluation.report import Report
from llmuxd.tools.evaluation.task import compact
from llmuxd.tools.tune.plan import Plan
from llmuxd.tools.tune.progress import Progress


class Scores(NamedTuple):
    before: Report | None
    obstacle: str | None  # why there is none before
    after: Report


def score(plan: Plan) -> Scores:
    options: dict[str, object] = {"model": plan.base, "model_dir": plan.adapter.parent}
    options |= {"threads": plan.threads} if plan.threads else {}
    try:
        with tempfile.TemporaryDirectory() as work, OwnDaemon(Path(work), options) as daemon:
            return _score(daemon.client, plan)
    except BenchError as error:
        raise failure(f"{plan.adapter} is written, but could not be scored: {error}") from None


def _score(client: Client, plan: Plan) -> Scores:
    everything = [*plan.examples, *plan.cases]
    longest = max((compact(each.answer) for each in everything), key=lambda text: len(text.encode()))
    # An untuned model may ramble for minutes, and a reply that is far longer than any answer is wrong anyway.
    max_tokens = 2 * len(client.tokenize(longest)) + 32
    before = obstacle = None
    try:
        before = evaluate(
            client,
            plan.cases,
            plan.task,
            system=plan.given_system,
            labels=labels_of(everything) if plan.task.wants_text else None,
            on_progress=Progress("Scoring the model").show,
            max_tokens=max_tokens,
        )
    except LlmuxdError as error:
        if error.code not in (Code.INVALID_REQUEST, Code.CONTEXT_OVERFLOW, Code.TOO_LARGE):
            raise
        cannot_call = plan.tools and not client.hello()["tools"]
        obstacle = "the model cannot call tools untuned" if cannot_call else error.message
    after = evaluate(
        client,
        plan.cases,
        plan.task,
        adapter=plan.adapter.stem,
        on_progress=Progress("Scoring the adapter").show,
        max_tokens=max_tokens,
    )
    return Scores(before, obstacle, after)
