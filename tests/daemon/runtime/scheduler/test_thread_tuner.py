"""The thread count on simulated boards."""

import itertools

import pytest

from llmuxd.board.cpu import CpuTimes
from llmuxd.daemon.runtime.scheduler.free_cores import FreeCores
from llmuxd.daemon.runtime.scheduler.thread_tuner import ThreadTuner
from support.simulated_board import Model, SimulatedBoard

LARGE = Model(0.025, 0.015)
# Decodes fastest on two threads, however many cores there are.
SMALL = Model(0.012, 0.001, memory_threads=2, meeting_cost=0.1)
PROMPT = 32

seeds = pytest.mark.parametrize("seed", range(2))
speeds = pytest.mark.parametrize("slowdown", [1, 20])


class Engine:
    def __init__(self, cores, **board):
        self.board = board = SimulatedBoard(cores, **board)
        clocks = (board.clock, board.cpu_clock)
        self.tuner = ThreadTuner(FreeCores(board.read_times, board.count_runnable, *clocks), *clocks)
        self.most = cores
        self.counts = []

    def step(self, model=LARGE, tokens=1):
        threads = self.tuner.choose(model, tokens, self.most)
        self.tuner.record(self.board.step(model, tokens, threads))
        self.counts.append(threads)
        return threads

    def run(self, seconds, models=(LARGE,), tokens=1):
        """Returns the speed as a share of that on each model's best fixed count. `seconds` is slowed too."""
        board, best, taken = self.board, 0.0, 0.0
        end = board.now + seconds * board.slowdown
        self.counts = []
        choices = range(1, self.most + 1)
        least = {model: min(board.cost(model, tokens, count)[0] for count in choices) for model in models}
        for model in itertools.takewhile(lambda _: board.now < end, itertools.cycle(models)):
            taken += board.cost(model, tokens, self.step(model, tokens))[0]
            best += least[model]
        return best / taken


@seeds
@speeds
@pytest.mark.parametrize("cores", [1, 2, 3, 4, 8])
def test_a_quiet_board_loses_nothing(cores, slowdown, seed):
    engine = Engine(cores, seed=seed, slowdown=slowdown)
    assert engine.run(0.5) == 1
    assert engine.run(10) > 0.995
    assert engine.run(30, tokens=PROMPT) == 1


@seeds
@speeds
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize(("cores", "neighbours"), [(2, 1), (3, 1), (4, 1), (4, 2), (8, 1), (8, 3)])
def test_busy_neighbours_get_their_cores_within_a_second_and_give_them_back(
    cores, neighbours, tokens, slowdown, seed
):
    engine = Engine(cores, seed=seed, slowdown=slowdown)
    engine.run(2 + seed / 7, tokens=tokens)
    engine.board.neighbours = neighbours
    engine.run(1, tokens=tokens)
    assert engine.run(10, tokens=tokens) > 0.9
    assert engine.run(5, tokens=tokens) > 0.98
    assert max(engine.counts) == cores - neighbours, "no trial is made on a neighbour's core"
    engine.board.neighbours = 0
    engine.run(0.5, tokens=tokens)
    assert engine.step(tokens=tokens) == cores


def test_one_thread_runs_when_no_core_is_free():
    engine = Engine(2)
    engine.board.neighbours = 5
    engine.run(2)
    engine.run(20)
    assert set(engine.counts) == {1}


@seeds
@speeds
@pytest.mark.parametrize("cores", [2, 4, 8])
def test_step_times_alone_suffice_where_the_kernel_keeps_no_accounts(cores, slowdown, seed):
    engine = Engine(cores, seed=seed, slowdown=slowdown, keeps_accounts=False)
    engine.run(2)
    engine.board.neighbours = 1
    engine.run(5)
    started, before = engine.board.now, engine.board.neighbour_seconds
    assert engine.run(30) > 0.95
    assert (engine.board.neighbour_seconds - before) / (engine.board.now - started) > 0.97
    engine.board.neighbours = 0
    engine.run(20)
    assert engine.tuner.threads == cores


@seeds
@pytest.mark.parametrize("tokens", [1, PROMPT])
@pytest.mark.parametrize("cores", [2, 4, 8])
@pytest.mark.parametrize("load", [0.1, 0.2, 0.3, 0.5, 0.7])
def test_a_neighbour_that_wants_part_of_a_core(load, cores, tokens, seed):
    engine = Engine(cores, seed=seed)
    engine.board.neighbours = load
    engine.run(20, tokens=tokens)
    speed = engine.run(10, tokens=tokens)
    if load < 0.4:
        assert speed > 0.85
    else:
        assert engine.tuner.threads == cores - 1


@seeds
@speeds
def test_models_that_take_turns_each_find_their_own_count(slowdown, seed):
    engine = Engine(8, seed=seed, slowdown=slowdown)
    engine.run(30, [LARGE, SMALL])
    assert engine.run(10, [LARGE, SMALL]) > 0.97
    assert engine.step(SMALL, PROMPT) == 8


def test_the_maximum_binds_at_once_and_is_no_obstacle_afterwards():
    engine = Engine(8)
    for engine.most in (8, 4, 1, 8):
        engine.run(10)
        assert engine.counts[0] == max(engine.counts) == engine.most


@pytest.mark.parametrize(("still_there", "threads"), [(1, 1), (0, 2)])
def test_a_program_that_ran_while_we_rested_counts_only_if_it_still_runs(still_there, threads):
    engine = Engine(2)
    engine.board.neighbours = 1
    engine.run(2)
    engine.board.rest(5)
    engine.board.neighbours = still_there
    engine.tuner.record(0)  # a step that only moves KV
    assert engine.step(tokens=PROMPT) == threads


def test_a_program_that_began_late_in_a_long_rest_keeps_its_core_from_the_first_step():
    engine = Engine(2)
    engine.run(2)
    engine.board.rest(3600)
    engine.board.neighbours = 1
    engine.board.rest(10)
    assert engine.step(tokens=PROMPT) == 1


def test_an_app_that_stops_just_after_asking_takes_no_core():
    board, runnable = SimulatedBoard(2), iter([2, 1, 1, 0])
    free_cores = FreeCores(board.read_times, runnable.__next__, board.clock, board.cpu_clock)
    board.neighbours = 2
    board.rest(2)
    assert free_cores.count(after_rest=True) == 2


def test_a_program_on_other_cores_takes_none_of_ours_after_a_long_rest():
    board = SimulatedBoard(2)
    free_cores = FreeCores(
        lambda: board.read_times()._replace(is_whole_machine=False), lambda: 1, board.clock, board.cpu_clock
    )
    board.rest(3600)
    assert free_cores.count(after_rest=True) == 2


def test_a_low_count_for_prompts_does_not_outlast_a_rest():
    engine = Engine(2, keeps_accounts=False)
    engine.board.neighbours = 1
    engine.run(30, tokens=PROMPT)
    assert engine.tuner.threads == 1
    engine.board.rest(1)
    assert engine.step(tokens=PROMPT + 1) == 2


def test_a_step_that_was_cut_short_is_no_evidence():
    engine = Engine(2)
    for _ in range(2000):
        if engine.tuner.choose(LARGE, 1, 2) == 1:
            engine.board.rest(0.0001, cores_used=1)
            engine.tuner.record(0)
        else:
            engine.tuner.record(engine.board.step(LARGE, 1, 2))
        assert engine.tuner.threads == 2


@pytest.mark.parametrize(
    "later",
    [CpuTimes({0: 0, 1: 0}, 0), CpuTimes({2: 0, 3: 0}, 900)],
    ids=["counters that stand still", "moved to other cores"],
)
def test_readings_that_cannot_be_compared_take_no_core_away(later):
    board = SimulatedBoard(2)
    readings = iter([CpuTimes({0: 0, 1: 0}, 0), later])
    free_cores = FreeCores(readings.__next__, lambda: 3, board.clock, board.cpu_clock)
    board.rest(1)
    assert free_cores.count(after_rest=False) == 2
