"""`cpu_percent` on a simulated clock."""

import bisect
import random

import pytest

from llmuxd.daemon.runtime.scheduler.cpu_cap import CpuCap
from support.simulated_board import Model, SimulatedBoard

LARGE, SMALL, TINY = Model(0.025, 0.012), Model(0.006, 0.004), Model(0.0002, 0.00001)


class Engine:
    def __init__(self, percent, cores=2, **board):
        self.board = SimulatedBoard(cores, **board)
        self.cap = CpuCap(percent, self.board.clock, self.board.cpu_clock)
        self.samples = []

    def step(self, model=LARGE, tokens=1, is_exempt=False, busy_in_pause=0.0):
        board = self.board
        if not is_exempt and self.cap.pause:
            board.rest(self.cap.pause + 0.001, busy_in_pause)  # timers are late
        self.samples.append((board.now, board.cpu_seconds))
        self.cap.begin_step()
        board.step(model, tokens, board.cores if is_exempt else min(board.cores, self.cap.threads))
        self.cap.end_step(is_exempt)
        board.rest(0.0003 * board.slowdown, cores_used=1)  # the event loop's part
        self.samples.append((board.now, board.cpu_seconds))

    def percents(self, seconds):
        """The CPU used in every stretch of at least that length."""
        for start, cpu_seconds in self.samples:
            if (index := bisect.bisect(self.samples, (start + seconds,))) < len(self.samples):
                end, cpu_seconds_then = self.samples[index]
                yield 100 * (cpu_seconds_then - cpu_seconds) / (end - start)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("slowdown", [1, 20])
@pytest.mark.parametrize("models", [[LARGE], [TINY], [LARGE, SMALL, TINY]])
def test_use_stays_near_the_cap_in_every_few_seconds_even_after_idleness(models, slowdown, seed):
    engine, rng = Engine(25, seed=seed, slowdown=slowdown), random.Random(seed)
    engine.board.rest(3600)
    while engine.board.now < 3600 + 15 * slowdown:
        engine.step(rng.choice(models), rng.choice([1, 1, 8]))
    percents = list(engine.percents(4 * slowdown))
    assert 20 < min(percents) <= max(percents) < 28


@pytest.mark.parametrize("percent", [1, 10, 60, 100, 150, 330])
def test_the_average_is_just_under_any_cap(percent):
    engine = Engine(percent, cores=4)
    for _ in range(500):
        engine.step()
    assert 0.9 * percent < 100 * engine.board.cpu_seconds / engine.board.now <= percent


def test_interactive_steps_leave_no_debt():
    engine = Engine(25)
    for _ in range(100):
        engine.step(is_exempt=True)
    assert engine.cap.pause == 0
    engine.step()
    assert 0 < engine.cap.pause < 0.2


def test_time_spent_waiting_for_a_core_is_not_charged():
    engine = Engine(25, cores=1)
    engine.board.neighbours = 1
    for _ in range(50):
        engine.step()
        assert engine.cap.pause == 0


def test_work_between_steps_is_charged_but_cannot_stop_them():
    engine = Engine(25)
    for _ in range(200):
        engine.step(busy_in_pause=0.1)
    assert 23 < 100 * engine.board.cpu_seconds / engine.board.now < 25
    for _ in range(200):
        engine.step(busy_in_pause=1)
        assert engine.cap.pause < 2


def test_preparing_a_turn_is_repaid_and_what_was_done_while_idle_is_not():
    engine = Engine(25)
    engine.board.rest(3600, cores_used=0.01)
    engine.cap.end_idleness()
    engine.samples.append((engine.board.now, engine.board.cpu_seconds))
    engine.board.rest(0.5, cores_used=1)
    for _ in range(30):
        engine.step()
    assert 22 < next(engine.percents(4)) < 26
