"""From a plan to an adapter in the store. This needs the `tune` extra."""

import contextlib
import json
import random
import shutil
import statistics
from collections import deque

import torch

from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.tools.ctl.exit_codes import bad_input
from llmuxd.tools.ctl.output import note
from llmuxd.tools.evaluation.text_file import bad_line
from llmuxd.tools.pull.fetch import publish, workspace
from llmuxd.tools.pull.gguf_file import open_writer, write_tensors
from llmuxd.tools.tune.decoder import Weights
from llmuxd.tools.tune.lessons import Lesson, LessonWriter
from llmuxd.tools.tune.plan import Plan
from llmuxd.tools.tune.progress import Progress
from llmuxd.tools.tune.store import adapter_path
from llmuxd.tools.tune.syllabus import teaching_order
from llmuxd.tools.tune.training import ALPHA, Trainer, choose_hardware

_MOST_EXAMPLE_TOKENS = 2048
_SMOOTHED_STEPS = 20


def tune(plan: Plan) -> float:
    """Gives the seconds that training took."""
    if plan.threads:
        torch.set_num_threads(plan.threads)
    lessons = _write_lessons(plan)
    weights = Weights(plan.base)
    device, dtype = choose_hardware()
    trainer = Trainer(weights, plan.rank, plan.seed, device, dtype)
    note(
        f"Tuning {plan.base.stem} on {len(plan.examples)} examples, {plan.epochs} times over "
        f"({device}, {str(dtype).removeprefix('torch.')})."
    )
    progress, done, losses = Progress("Training"), 0, deque[float](maxlen=_SMOOTHED_STEPS)
    for count, loss in trainer.train(lessons):
        done += count
        losses.append(loss)
        progress.show(done, len(lessons), f", loss {statistics.fmean(losses):.3f}")
    seconds = progress.seconds
    _save(plan, weights, trainer)
    return seconds


def _write_lessons(plan: Plan) -> list[Lesson]:
    try:
        with contextlib.closing(Model(plan.base, dry_run=True)) as model:
            writer = LessonWriter(model, plan.task, plan.system)
            most = min(model.trained_context, _MOST_EXAMPLE_TOKENS)
            for example in plan.examples:
                if (length := writer.write(example.text, example.answer).length) > most:
                    cause = f"with its prompt and answer this is {length} tokens, and the limit is {most}"
                    raise bad_line(plan.examples_path, example.line, cause)
            order = teaching_order(plan.examples, plan.task, plan.epochs, random.Random(plan.seed))
            return [writer.write(text, answer) for text, answer in order]
    except StartupError as error:
        raise bad_input(f"cannot tune {plan.base.stem}: {error}") from None


def _save(plan: Plan, weights: Weights, trainer: Trainer) -> None:
    metadata = {
        "general.type": "adapter",
        "adapter.type": "lora",
        "general.base_model.0.name": weights.field("general.name", plan.base.stem),
        "llmuxd.adapter.model": plan.base.stem,
        "llmuxd.adapter.system": plan.system,
    }
    if plan.tools:
        metadata["llmuxd.adapter.tools"] = json.dumps(plan.tools, ensure_ascii=False)
    with workspace(plan.adapter) as work:
        adapter_path(plan.adapter.stem)  # a model may have taken the name meanwhile
        tensors = {name: tensor.half().numpy() for name, tensor in trainer.tensors().items()}
        with open_writer(work / "adapter", weights.architecture, metadata) as writer:
            writer.add_float32("adapter.lora.alpha", ALPHA)
            write_tensors(writer, tensors.items)
        if plan.adapter.exists():
            # The new one may be worse. No daemon serves a file of this name.
            earlier = plan.adapter.with_suffix(".previous")
            shutil.copyfile(plan.adapter, work / "earlier")
            publish(work / "earlier", earlier)
            note(f"The adapter that it replaces is kept as {earlier}.")
        publish(work / "adapter", plan.adapter)
