import itertools
import json

import pytest

from llmuxd.board.survey import Strain
from llmuxd.daemon.observe.governor import LOW_SCORE, MISSES_TO_DEGRADE, Governor, health_score
from support.ctl import ctl

CALM = Strain(50.0, 85.0, False)
HOT = CALM._replace(temperature_c=81.0)
WARM = CALM._replace(temperature_c=78.0)


class Rig:
    def __init__(self, target_ms=None):
        self.now = 0.0
        self.governor = Governor(lambda: self.now, target_ms)

    def live(self, strains, seconds):
        """Updates once a second, and returns the levels that were passed through."""
        levels = [self.governor.level]
        for strain in itertools.islice(itertools.cycle(strains), seconds):
            self.now += 1
            self.governor.update(strain)
            levels.append(self.governor.level)
        return [level for level, _ in itertools.groupby(levels)]


@pytest.mark.parametrize(
    ("strain", "cause"),
    [
        (HOT, "heat"),
        (HOT._replace(trip_c=None), "heat"),
        (CALM._replace(temperature_c=None, throttled=True), "heat"),
    ],
)
def test_it_degrades_and_recovers_one_step_at_a_time(strain, cause):
    rig = Rig()
    assert rig.live([strain], 60) == [0, 1, 2, 3]
    assert rig.governor.cause == cause
    assert rig.live([CALM], 60) == [3, 2, 1, 0]
    assert rig.governor.cause is None


@pytest.mark.parametrize(
    "strain",
    [
        CALM,
        WARM,
        Strain(None, None, None),
        CALM._replace(temperature_c=90.0, trip_c=110.0),
    ],
)
def test_ordinary_conditions_do_not_degrade(strain):
    assert Rig().live([strain], 300) == [0]


def test_a_reading_that_hovers_at_the_threshold_does_not_flap():
    assert Rig().live([HOT] + [WARM] * 40, 600) == [0, 1, 2, 3]


def test_a_board_that_stays_warm_recovers_slowly():
    rig = Rig()
    rig.live([HOT], 60)
    assert rig.live([WARM], 100) == [3]
    assert rig.live([CALM], 1) == [3, 2]
    assert rig.live([WARM], 300) == [2, 1, 0]


def test_frequent_updates_do_not_hasten_it():
    rig = Rig()
    for _ in range(1000):
        rig.governor.update(HOT)
    assert rig.governor.level == 1


@pytest.mark.parametrize(("strain", "level"), [(CALM, 0), (HOT, 3)])
def test_after_a_long_idle_time_one_reading_decides(strain, level):
    rig = Rig()
    rig.live([HOT], 60)
    rig.now += 3600
    rig.governor.update(strain)
    assert rig.governor.level == level


@pytest.mark.parametrize(
    ("target_ms", "misses", "levels"), [(500, 3, [0, 1, 0]), (500, 2, [0]), (None, 6, [0])]
)
def test_repeated_misses_of_a_configured_target_cost_one_step(target_ms, misses, levels):
    rig = Rig(target_ms)
    for seconds in [0.1] * 3 + [0.9] * misses:
        rig.governor.record_first_text(seconds)
    assert rig.live([CALM], 120) == levels


def test_the_score_is_low_only_when_troubles_combine():
    assert health_score(1.0, 0.0, 0.001, 0) == 100
    assert health_score(0.0, 1.0, 1000, 1000) == 0
    assert health_score(0.0, 0.0, 0.1, 0) >= LOW_SCORE
    assert health_score(1.0, 1.0, 1000, 1000) >= LOW_SCORE
    assert health_score(0.05, 0.25, 0.1, 12) < LOW_SCORE


def test_the_daemon_degrades_on_a_missed_target_and_says_so_everywhere(start_daemon, smol_model):
    daemon = start_daemon(smol_model, memory="320M", first_text_target_ms=1)
    with daemon.client() as client:
        for number in range(MISSES_TO_DEGRADE):
            client.generate(prompt=f"{number} is a number that", max_tokens=1, priority="interactive")
        status = client.status()
        assert (status["level"], status["health"]["cause"]) == (1, "latency")
        assert "llmuxd_level 1\n" in client.metrics()
    assert json.loads(daemon.socket.with_name("status").read_text())["state"] == "degraded"
    assert "first_text_target_ms" in ctl(daemon.socket, "doctor").stdout
