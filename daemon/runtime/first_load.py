"""Loads the default model at start-up, which also fixes the daemon's own part of the memory plan."""

import contextlib
import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from llmuxd.board.headroom import Headroom
from llmuxd.board.memory import default_budget
from llmuxd.daemon.common.errors import StartupError
from llmuxd.daemon.config import Config
from llmuxd.daemon.memory.plan import Lease, MemoryPlan
from llmuxd.daemon.runtime.engine.encoder import open_context
from llmuxd.daemon.runtime.engine.step import require_warm, warm_up_step
from llmuxd.daemon.runtime.engine.weights import Weights
from llmuxd.daemon.runtime.loading import Blueprint, rehearse
from llmuxd.daemon.runtime.model_loader import LOAD_MARGIN
from llmuxd.daemon.storage.catalog import Catalog, name_of
from llmuxd.daemon.storage.model_file import ModelFile
from llmuxd.daemon.storage.model_store import default_model, models_directory
from llmuxd.protocol.limits import MIB

log = logging.getLogger(__name__)


class FirstLoad(NamedTuple):
    blueprint: Blueprint
    catalog: Catalog
    lease: Lease  # as much as the board has room for
    weights: Weights | None
    seconds: float


def load_default(config: Config) -> FirstLoad:
    started, directory = time.monotonic(), config.model_dir
    # A service's user may have no home.
    with contextlib.suppress(RuntimeError):
        directory = directory or models_directory()
    file = _default_file(config.model or (directory and default_model(directory)))
    loads: list[tuple[Lease, Weights | None]] = []

    def load_if_room(blueprint: Blueprint) -> None:
        whole = blueprint.lease
        room = Headroom().spare_bytes() + whole.needs.vocabulary - LOAD_MARGIN
        lease = whole.with_pool(blueprint.least_pool_tokens).grown(room, whole.pool_tokens)
        if lease.total <= room:
            loads.append((lease, blueprint.load_weights()))
        else:
            log.warning(
                "starting asleep: the model needs %d MiB, and %d MiB are free",
                lease.total // MIB,
                max(0, room) // MIB,
            )
            loads.append((Lease(whole.needs, has_weights=False), None))

    base = MemoryPlan(config.memory or default_budget(), 0, config.limits)
    blueprint = rehearse(file, config, base, load_if_room)
    shown = blueprint.plan if config.memory else replace(blueprint.plan, budget=blueprint.plan.total)
    log.info("memory plan for %s:\n%s", file.name, "\n".join(shown.table()))
    shape = blueprint.shape
    pool = f"KV: {shape.cells} tokens as {shape.kv_type}" if blueprint.kind == "chat" else "it embeds"
    log.info("%s; window %d; up to %d threads", pool, blueprint.window, shape.threads)
    return FirstLoad(blueprint, Catalog(file, directory), *loads[0], time.monotonic() - started)


def try_step(first: FirstLoad) -> None:
    """For `--check`: an engine that was built for another CPU loads, and fails only when it computes."""
    if first.weights:
        shape = replace(first.blueprint.shape, cells=first.lease.pool_tokens)
        with contextlib.closing(open_context(first.blueprint.model, shape)) as context:
            require_warm(context.run(warm_up_step(shape.threads)))
            log.info("the engine runs, with KV aligned to %d bytes", context.kv_alignment)


def _default_file(path: Path | None) -> ModelFile:
    if path is None:
        raise StartupError("there is no model: run `llmuxctl pull` to fetch one, or give --model FILE")
    try:
        return ModelFile.at(name_of(path), path.absolute())
    except OSError as error:
        raise StartupError(f"cannot read the model {path}: {error.strerror}") from None
