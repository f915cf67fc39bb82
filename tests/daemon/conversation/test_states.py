import random

import pytest

from llmuxd.daemon.conversation.states import MOVES, IllegalMoveError, StateMachine, TurnState

ENDS = {TurnState.COMPLETED, TurnState.ABORTED, TurnState.ERROR}


def test_the_states_are_those_of_the_protocol():
    names = "idle queued starting running completing completed aborting aborted error"
    assert {state.value for state in MOVES} == set(names.split())


def test_a_turn_begins_queued_ends_once_and_cannot_both_abort_and_complete():
    rng, machine = random.Random(1), StateMachine()
    turn, seen = [], set()
    for target in rng.choices(list(TurnState), k=20_000):
        before = machine.state
        if not machine.can_move(target):
            with pytest.raises(IllegalMoveError, match=f"{before.value} cannot become {target.value}"):
                machine.move(target)
            assert machine.state is before
            continue
        machine.move(target)
        assert (target is TurnState.QUEUED) == (not turn)
        assert target not in turn
        turn.append(target)
        if target in ENDS:
            assert not {TurnState.ABORTING, TurnState.COMPLETING} <= set(turn)
            assert (target, before) != (TurnState.COMPLETED, TurnState.ABORTING)
            seen.update(turn)
            turn = []
    assert seen == set(TurnState) - {TurnState.IDLE}


def test_a_turn_can_be_aborted_until_it_is_being_committed():
    abortable = {state for state, targets in MOVES.items() if TurnState.ABORTING in targets}
    assert abortable == {TurnState.QUEUED, TurnState.STARTING, TurnState.RUNNING}
