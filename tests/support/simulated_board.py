"""Cores, neighbours and step times on a simulated clock, for the policies that share the CPU."""

import math
import random
from dataclasses import dataclass

from llmuxd.board.cpu import CpuTimes


@dataclass(frozen=True)
class Model:
    """One thread's seconds for a step. Reading the weights gains nothing from more than `memory_threads`."""

    weights_seconds: float
    token_seconds: float
    memory_threads: int = 8
    meeting_cost: float = 0.0  # of each further thread, as a share of `weights_seconds`


class SimulatedBoard:
    def __init__(self, cores, seed=0, slowdown=1, keeps_accounts=True):
        self.cores, self.slowdown, self.keeps_accounts = cores, slowdown, keeps_accounts
        self.neighbours = 0.0  # how many cores they want
        self.now = self.cpu_seconds = self.neighbour_seconds = self._idle_seconds = 0.0
        self._random = random.Random(seed)

    def clock(self):
        return self.now

    def cpu_clock(self):
        return self.cpu_seconds

    def read_times(self):
        if not self.keeps_accounts:
            return None
        idle = {
            cpu: math.floor(self._idle_seconds / self.cores * 100 + cpu / 8) / 100
            for cpu in range(self.cores)
        }
        return CpuTimes(idle, int(self.now * 100 * self.cores), is_whole_machine=True)

    def count_runnable(self):
        return math.ceil(self.neighbours)

    def cost(self, model, tokens, threads):
        """A step's seconds, the cores that it uses, and those that the neighbours get meanwhile."""
        weights = model.weights_seconds * (
            1 / min(threads, model.memory_threads) + model.meeting_cost * (threads - 1)
        )
        seconds = self.slowdown * (weights + model.token_seconds * tokens / threads)
        # For this share of the time, every thread waits for one that has no core.
        crowded = min(1, max(0, threads + self.neighbours - self.cores))
        speed = 1 - 0.85 * crowded
        return seconds / speed, threads * speed, min(self.cores - 0.15, self.neighbours * (1 - 0.3 * crowded))

    def step(self, model, tokens, threads):
        seconds, ours, theirs = self.cost(model, tokens, threads)
        seconds *= self._random.uniform(0.95, 1.05) * (2 if self._random.random() < 0.01 else 1)
        self._pass(seconds, ours, theirs)
        return seconds

    def rest(self, seconds, cores_used=0.0):
        self._pass(seconds, cores_used, self.neighbours)

    def _pass(self, seconds, ours, theirs):
        self.now += seconds
        self.cpu_seconds += ours * seconds
        self.neighbour_seconds += theirs * seconds
        self._idle_seconds += max(0, self.cores - ours - theirs) * seconds
