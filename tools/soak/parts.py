"""Runs the soak's parts one after another, each on a daemon of its own."""

import asyncio
import functools
import shutil
from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from llmuxd.protocol.limits import MIB
from llmuxd.tools.soak.app import STALL_SECONDS
from llmuxd.tools.soak.check import Check
from llmuxd.tools.soak.daemon import Daemon
from llmuxd.tools.soak.fairness import try_fairness
from llmuxd.tools.soak.link import Tally, until_fault
from llmuxd.tools.soak.reuse import try_reuse
from llmuxd.tools.soak.run import Length, Outcome, Run
from llmuxd.tools.soak.script import WINDOW
from llmuxd.tools.soak.sleep import try_sleep
from llmuxd.tools.soak.trial import Trial
from llmuxd.tools.soak.urgency import try_urgency
from llmuxd.tools.soak.verdict import describe, judge

Act = Callable[[Trial], Awaitable[list[Check]]]

PARTS = ("reuse", "fairness", "urgency", "sleep", "mixed")
DEFAULT_SLEEPS = 500
# What a 400 MiB budget leaves beside the default model. A PC's defaults would put nothing under pressure.
_BOARD_OPTIONS = {"kv_tokens": 1536, "buffer_bytes": 8 * MIB}
_MIXED_OPTIONS = {
    # Far less than the apps' histories, so that turns are suspended and blocks evicted all the time.
    "context": WINDOW,
    "kv_tokens": 4 * WINDOW,
    # All the apps are one process, and each has a second session and connection at times.
    "sessions_per_client": 256,
    "connections_per_client": 256,
    "unread_output_timeout_ms": STALL_SECONDS * 1000,
}
# A disk tier of twice the model's size holds a few hundred blocks, so it too fills and turns over.
_DISK_BYTES_PER_MODEL_BYTE = 2
_LEAST_DISK_BYTES = 4 * MIB


@dataclass(frozen=True)
class Soak:
    """A broken promise that leaves nothing to go on with raises Fault, with the log's last lines."""

    directory: Path
    model: Path
    options: Mapping[str, object]  # configuration keys
    say: Callable[[str], None]
    seed: int = 1
    slowdown: int = 1
    other_model: Path | None = None  # for the sleep part
    sleeps: int = DEFAULT_SLEEPS
    stop: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, parts: Collection[str], length: Length, backlog_seconds: float) -> list[Check]:
        models = [model.stem for model in (self.model, self.other_model) if model]
        trials: dict[str, Act] = {
            "reuse": try_reuse,
            "fairness": try_fairness,
            "urgency": functools.partial(try_urgency, seconds=backlog_seconds),
            "sleep": functools.partial(try_sleep, models=models, sleeps=self.sleeps),
        }
        verdict = []
        for part in PARTS:
            if part in parts and not self.stop.is_set():
                self.say(f"\n{part}")
                checks = (
                    await self.trial(part, trials[part]) if part in trials else (await self.mix(length))[1]
                )
                self.say("\n".join(map(str, checks)))
                verdict += checks
        return verdict

    def _daemon(self, name: str, options: Mapping[str, object]) -> Daemon:
        models = {"model": self.model, "model_dir": self.other_model and self.other_model.parent}
        return Daemon(self.directory / name, {**models, **options, **self.options}, self.slowdown)

    def _show_crash(self, daemon: Daemon, crash_check: Check) -> None:
        if not crash_check.passed:
            self.say(daemon.log_ending())

    async def trial(self, name: str, act: Act) -> list[Check]:
        daemon = self._daemon(name, {} if self.options.get("memory") else _BOARD_OPTIONS)

        async def work(tally: Tally) -> tuple[Trial, list[Check]]:
            trial = Trial(daemon, tally, self.seed, self.stop, self.say)
            await trial.connect()
            checks = await act(trial)
            await trial.disconnect()
            return trial, checks

        with daemon.running():
            trial, checks = await until_fault(work)
        shutil.rmtree(daemon.state)
        checks += trial.judge_daemon()
        self._show_crash(daemon, checks[-1])
        return checks

    async def mix(self, length: Length) -> tuple[Outcome, list[Check]]:
        disk_bytes = max(_LEAST_DISK_BYTES, _DISK_BYTES_PER_MODEL_BYTE * self.model.stat().st_size)
        daemon = self._daemon("mixed", _MIXED_OPTIONS | {"kv_disk_bytes": disk_bytes})
        with daemon.running():
            outcome = await until_fault(
                lambda tally: Run(daemon, tally, length, self.seed, self.stop, self.say).outcome()
            )
            # Listed before the stop, which would tidy away what a running daemon had forgotten.
            block_files = [path.name for path in daemon.state.glob("kv/*/*")]
        checks = judge(outcome, daemon.logs[0], block_files)
        self._show_crash(daemon, checks[0])
        self.say("\n".join(describe(outcome)))
        return outcome, checks
