"""The model, budget and sizes that every workload of a run shares."""

import sys
from dataclasses import dataclass
from pathlib import Path

from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.prose import Prose

SYSTEM = "You are a helpful assistant."


@dataclass
class Rig:
    model: Path
    memory_bytes: int
    threads: int
    repeat: int
    quick: bool
    work: Path
    characters_per_token: float = 4.0
    prompt_rate: float = 0.0  # tokens a second; waits are scaled by it, so that they suit a board too

    @property
    def options(self) -> dict[str, object]:
        return {"model": self.model, "memory": self.memory_bytes, "threads": self.threads}

    def daemon(self, **options: object) -> OwnDaemon:
        settings = " ".join(f"{key}={value}" for key, value in options.items())
        return OwnDaemon(self.work, self.options | options, settings)

    def calibrate(self) -> None:
        with self.daemon() as daemon:
            sample = self.prose("calibration").passage(2000)
            self.characters_per_token = len(sample) / daemon.count_tokens(sample)
            self.prompt_rate = daemon.converse(SYSTEM).say(self.prose("rate").passage(150), 1).prompt_rate

    def prose(self, seed: str) -> Prose:
        return Prose(seed, self.characters_per_token)

    def size(self, full: int, quick: int) -> int:
        return quick if self.quick else full

    def seconds_to_read(self, tokens: float) -> float:
        return tokens / self.prompt_rate


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
