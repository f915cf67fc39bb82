"""`llmuxctl pull` on the folders that PEFT saves."""

import json
import shutil

import numpy as np
import pytest

from llmuxd.daemon.storage.model_store import default_model
from llmuxd.tools.pull.provenance import Provenance, model_name
from support.bare_model import BareModel
from support.checkpoint import GRANITE_4, Checkpoint, safetensors
from support.pulling import metadata, reference

PROMPT = list(range(30, 250, 5))
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
DOWN, UP = f"{QUERY}.lora_A.weight", f"{QUERY}.lora_B.weight"
BASE_NAME = "general.base_model.0.name"


def save_adapter(base, tensors=None, **config):
    """Beside `base`. A tensor that is None is left out."""
    directory = base.with_name("doorbell")
    directory.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base), "r": 4, "lora_alpha": 8} | config
    (directory / "adapter_config.json").write_text(json.dumps(config))
    tensors = {DOWN: np.ones((4, 64)), UP: np.ones((64, 4))} | (tensors or {})
    kept = {name: array for name, array in tensors.items() if array is not None}
    (directory / "adapter_model.safetensors").write_bytes(safetensors(kept, "F32"))
    return directory


@pytest.fixture
def base(folder):
    return Checkpoint().save(folder)


@pytest.mark.parametrize(
    ("config", "lora"),
    [
        ({}, {}),
        ({"head_dim": 64}, {"target_modules": ["q_proj", "k_proj"], "layers_to_transform": [1]}),
        ({}, {"use_rslora": True, "lora_alpha": 3}),
        (
            {},
            {
                "rank_pattern": {"k_proj": 2, "^model.layers.1.mlp.up_proj": 8},
                "alpha_pattern": {"0.self_attn.q_proj": 20, "(q|down)_proj": 1},
            },
        ),
        (GRANITE_4 | {"mamba_n_heads": 2}, {"rank_pattern": {"input_linear": 6}, "use_rslora": True}),
    ],
)
def test_the_engine_with_the_adapter_gives_pefts_logits(folder, pull, config, lora):
    torch, transformers, peft = map(reference, ("torch", "transformers", "peft"))
    torch.manual_seed(0)
    base = Checkpoint(**config).save(folder, "F32")
    lora = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "init_lora_weights": False} | lora
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **lora)).eval()
    model.save_pretrained(folder.with_name("doorbell"))
    with torch.no_grad():
        expected = model(torch.tensor([PROMPT]), use_cache=False).logits[0, -1].numpy()

    engine = BareModel(pull(base, "--quantisation", "F16"))
    error_without = np.std(engine.logits(PROMPT) - expected)
    engine.adapt(pull(folder.with_name("doorbell")))
    assert np.std(engine.logits(PROMPT) - expected) < min(0.01 * np.std(expected), 0.02 * error_without)


def test_an_adapter_names_its_base_as_the_base_does_and_is_never_the_default(base, pull):
    adapter = pull(save_adapter(base))
    assert adapter.name == "doorbell.gguf" and default_model() is None
    model = pull(base, "--name", "other")
    assert metadata(adapter, BASE_NAME) == metadata(model, "general.name") == "tuned"
    assert pull(save_adapter(base)) == adapter and "is up to date: an adapter for tuned" in pull.said
    assert pull(save_adapter(base, lora_alpha=16)) == adapter and "was replaced" in pull.said
    assert default_model() == model


def test_a_model_that_was_pulled_without_its_name_gains_it(base, pull, monkeypatch):
    described = Provenance.metadata
    with monkeypatch.context() as earlier:
        earlier.setattr(Provenance, "metadata", lambda it: dict([described(it).popitem()]))
        with pytest.raises(KeyError):
            metadata(pull(base), "general.name")
    assert metadata(pull(base), "general.name") == "tuned"


@pytest.mark.parametrize(
    "source", ["owner/Small-1B", "/content/Small-1B/", "/hub/models--owner--Small-1B/snapshots/12fd25f7"]
)
def test_a_model_has_one_name_wherever_it_was_loaded_from(source):
    assert model_name(source) == "Small-1B"


def test_a_base_that_is_elsewhere_must_be_named(base, pull, refusal):
    adapter = save_adapter(base, base_model_name_or_path="/content/drive/tuned")
    assert "name its base model with --base" in refusal(adapter)
    assert metadata(pull(adapter, "--base", base), BASE_NAME) == "tuned"
    assert "not made for SmolLM2-135M-Instruct" in refusal(adapter, "--base", "smollm2")
    assert "is for adapters" in refusal(base, "--base", base)
    assert "kept as F16" in refusal(adapter, "--quantisation", "Q4_0")
    shutil.copy(base / "config.json", adapter)
    assert metadata(pull(adapter), BASE_NAME) == "tuned"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"task_type": "SEQ_CLS"}, "'SEQ_CLS'"),
        ({"bias": "all"}, "biases"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base's weights"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "repeats layers"),
        ({"alora_invocation_tokens": [5]}, "after certain tokens"),
        ({"use_something_new": True}, "use_something_new"),
        ({"lora_alpha": "16"}, "lora_alpha is '16'"),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
    ],
)
def test_what_is_more_than_lora_is_refused(base, refusal, config, cause):
    assert cause in refusal(save_adapter(base, **config))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"base_model.model.model.embed_tokens.lora_embedding_A": np.ones((4, 266))}, "the embedding"),
        ({"base_model.model.lm_head.lora_A.weight": np.ones((4, 64))}, "the output layer"),
        ({f"{QUERY}.lora_magnitude_vector": np.ones(64)}, "lora_magnitude_vector"),
        ({DOWN.replace(".0.", ".2."): np.ones((4, 64))}, "no such linear layer"),
        ({UP: np.ones((96, 4))}, "not made for tuned"),
        ({UP: np.ones((64, 3))}, "not a pair"),
        ({UP: None}, "not a pair"),
        ({UP: None, DOWN: None}, "no tensors"),
        ({UP: np.full((64, 4), np.nan)}, "NaN"),
    ],
)
def test_tensors_that_do_not_suit_the_base_are_refused(base, refusal, tensors, cause):
    assert cause in refusal(save_adapter(base, tensors))


def test_missing_files_and_pickles_are_named(base, refusal):
    adapter = save_adapter(base)
    (adapter / "adapter_config.json").unlink()
    assert "has no adapter_config.json" in refusal(adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    assert "pickles" in refusal(adapter)
