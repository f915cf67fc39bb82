import random

import pytest

from llmuxd.daemon.sessions.states import MOVES, IllegalMoveError, State, StateMachine

ENDS = {State.COMPLETED, State.ABORTED, State.ERROR}


def test_the_states_are_those_of_the_protocol():
    names = "idle queued starting running completing completed aborting aborted error"
    assert {state.value for state in MOVES} == set(names.split())


def test_a_turn_begins_queued_ends_once_and_cannot_both_abort_and_complete():
    rng, machine = random.Random(1), StateMachine()
    turn, seen = [], set()
    for target in rng.choices(list(State), k=20_000):
        before = machine.state
        if not machine.can_move(target):
            with pytest.raises(IllegalMoveError, match=f"{before.value} cannot become {target.value}"):
                machine.move(target)
            assert machine.state is before
            continue
        machine.move(target)
        assert (target is State.QUEUED) == (not turn)
        assert target not in turn
        turn.append(target)
        if target in ENDS:
            assert not {State.ABORTING, State.COMPLETING} <= set(turn)
            assert (target, before) != (State.COMPLETED, State.ABORTING)
            seen.update(turn)
            turn = []
    assert seen == set(State) - {State.IDLE}


def test_a_turn_can_be_aborted_until_it_is_being_committed():
    abortable = {state for state, targets in MOVES.items() if State.ABORTING in targets}
    assert abortable == {State.QUEUED, State.STARTING, State.RUNNING}
