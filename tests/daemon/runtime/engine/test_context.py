"""The real engine against the ledger."""

import ctypes

import pytest

from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.runtime.engine.context import Context, ContextShape
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.step import Feed, Load, Outcome, Pick, Step
from llmuxd.daemon.runtime.engine.tensors import data_address
from llmuxd.daemon.runtime.kv.arena import Arena
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from llmuxd.tools.soak.tiny_models import ARCHITECTURES
from support.rig import Rig, Script, run_random_traffic, text

SHAPE = ContextShape(cells=512, sequences=9, kv_type="f16", threads=1)


@pytest.fixture
def load():
    opened = []

    def load(path, shape=SHAPE):
        opened.append(model := Model(path))
        opened.append(context := Context(model, shape))
        return model, context

    yield load
    for thing in reversed(opened):
        thing.close()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_ledger_matches_the_engines_positions_under_random_traffic(
    architecture, load, tiny_model, tmp_path
):
    model, context = load(tiny_model(architecture))
    assert model.policy.is_paged == (architecture == "llama")
    rig = Rig(
        tmp_path if model.policy.is_paged else None,
        can_cut=model.policy.is_paged,
        engine=context,
        slot=32_768,
    )
    run_random_traffic(rig, seed=3, actions=4000)
    assert rig.cache.counters.evicted_blocks


class LogitReader:
    def __init__(self, model, context):
        self._model, self._context = model, context

    def pick(self, rows, guesses):
        self.logits = self._context.logits(rows[0])[: self._model.vocab_size]
        return Pick([], done=True)


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
def test_restored_logits_are_identical_to_never_evicted_ones(kv_type, load, smol_model, tmp_path):
    model, context = load(smol_model, ContextShape(256, 9, kv_type, 1))
    rig = Rig(tmp_path, cells=256, engine=context, slot=400_000)
    owner = Owner(OwnerKind.SESSION, 1)
    rig.submit(text(1, 90), [], owner=owner, keeps=True)
    rig.run()

    def follow_up():
        reader = LogitReader(model, context)
        job = rig.submit([*text(1, 90), 42], [], owner=owner, picker=reader)
        rig.run()
        assert job.computed_prompt == 1
        return reader.logits, job.restored_prompt

    resident, restored_before = follow_up()
    # Attention sums in the order of the cells, so the pool is left empty for them to return in order.
    rig.submit(text(2, 250), [], scratch=True)
    rig.run()
    restored, restored_after = follow_up()
    assert (restored_before, restored_after) == (0, 90)
    assert restored == resident


def test_kv_tensors_and_staging_slots_are_16_byte_aligned(load, smol_model):
    _, context = load(smol_model)
    context.run(Step([], [Feed(0, 0, make_tokens([5]), make_tokens(), None)], 1))
    addresses = list(map(data_address, context.kv_tensors))
    assert len(addresses) == 2 * 30
    arena = Arena(4, 1001)
    slots = [ctypes.addressof(ctypes.c_char.from_buffer(arena.take("read"))) for _ in range(3)]
    assert [address % 16 for address in (*addresses, *slots)] == [0] * 63


def test_steps_that_would_kill_the_process_are_refused_before_the_engine_sees_them(load, tiny_model):
    model, context = load(tiny_model())
    reader = LogitReader(model, context)
    with pytest.raises(ValueError, match="too many tokens"):
        context.run(Step([], [Feed(0, 0, make_tokens([5] * 129), make_tokens(), None)], 1))
    with pytest.raises(ValueError, match="too many logit rows"):
        context.run(Step([], [Feed(0, 0, make_tokens([5]), make_tokens([5] * 9), reader)], 1))
    assert context.run(Step([Load(0, memoryview(bytearray(64)))], [], 1)).outcome is Outcome.LOST


@pytest.mark.parametrize(("needed_back", "picked"), [(False, [11, 12, 13, 14]), (True, [11])])
def test_a_lone_stream_runs_on_unless_the_loop_needs_the_engine_back(needed_back, picked, load, tiny_model):
    _, context = load(tiny_model())
    context.needed_back = needed_back
    feed = Feed(0, 0, make_tokens([5, 6]), make_tokens(), Script(range(11, 30)), run_on=3)
    assert context.run(Step([], [feed], 1)).picks == [Pick(picked, accepted=len(picked) - 1)]
    assert context.length(0) == 1 + len(picked)
