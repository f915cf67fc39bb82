"""What is trained is what the engine computes. PyTorch is imported late, to spare other runs."""

import numpy as np
import pytest

from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.tools.pull.fine_tunes import Choices, pull_folder
from llmuxd.tools.tune.lessons import Lesson
from support.bare_model import BareModel
from support.checkpoint import GRANITE_4, Checkpoint

LLAMA_3 = {
    "tie_word_embeddings": False,
    "attention_bias": True,
    "mlp_bias": True,
    "head_dim": 64,
    "rope_theta": 500.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4},
}


def lesson(prompt, answer):
    return Lesson(make_tokens(prompt), make_tokens(answer))


LESSONS = [
    lesson([5, 6, 7, 8, 9], [10, 11, 12]),
    lesson([5, 6, 7], [13]),
    lesson([5, 6, 7, *range(20, 60)], [14, 15]),
]


@pytest.fixture
def convert(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMUXD_MODELS", str(tmp_path / "models"))
    return lambda config, quantisation: pull_folder(
        Checkpoint(**config).save(tmp_path / "base"), Choices(quantisation=quantisation)
    )


@pytest.mark.parametrize(("config", "quantisation"), [({}, "Q4_0"), (LLAMA_3, "Q8_0"), (GRANITE_4, "Q8_0")])
def test_packed_lessons_get_the_logits_that_the_engine_gives_each_alone(convert, config, quantisation):
    import torch

    from llmuxd.tools.tune.decoder import Decoder, Weights
    from llmuxd.tools.tune.packing import packs

    path = convert(config, quantisation)
    (pack,) = packs(LESSONS)
    ours = Decoder(Weights(path), torch.float32)(*pack[:-1]).numpy()
    engine = BareModel(path)
    theirs = np.array(
        [
            engine.logits([*each.prompt, *each.answer[:at]])
            for each in LESSONS
            for at in range(len(each.answer))
        ]
    )
    assert pack.targets.tolist() == [10, 11, 12, 13, 14, 15]
    # The engine rounds activations to eight bits.
    assert np.linalg.norm(ours - theirs) < 0.05 * np.linalg.norm(theirs)


def test_a_shared_beginning_is_computed_once_and_long_lessons_apart():
    from llmuxd.tools.tune.packing import packs

    (pack,) = packs(LESSONS)
    assert pack.tokens.tolist().count(6) == 1
    long = [lesson([1, 2, *[token] * 400], [token]) for token in (3, 4)]
    assert [len(pack.tokens) for pack in packs(long)] == [402, 402]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_lowers_the_loss_in_either_type(convert, dtype):
    import torch

    from llmuxd.tools.tune.decoder import Weights
    from llmuxd.tools.tune.training import Trainer

    trainer = Trainer(Weights(convert({}, "Q8_0")), 8, 0, torch.device("cpu"), getattr(torch, dtype))
    losses = [loss for _, loss in trainer.train(LESSONS[:2] * 60)]
    assert losses[-1] < losses[0] / 4
    assert {tensor.dtype for tensor in trainer.tensors().values()} == {torch.float32}
