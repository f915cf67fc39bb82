import random

import pytest

from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.tools.soak.tiny_models import ARCHITECTURES, SLIDING_WINDOW, write_tiny_model
from support.bare_model import BareModel


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_reply_depends_on_distant_context_and_not_on_batch_shape(tiny_model, architecture):
    model = BareModel(tiny_model(architecture))
    rng = random.Random(0)
    for _ in range(5):
        rest = model.tokenize("".join(rng.choices("bcdfg klmpq", k=4 * SLIDING_WINDOW)))[1:]
        prompt = model.tokenize("1234") + rest
        reply = model.greedy(prompt, 24)
        assert len(reply) == 24 and model.text(reply).isprintable()
        assert model.greedy(prompt, 24, chunk=7) == reply
        assert model.greedy(model.tokenize("5678") + rest, 24) != reply


def test_the_engine_sees_each_kind_of_memory(tiny_model):
    models = {name: BareModel(tiny_model(name)) for name in ARCHITECTURES}
    assert [name for name, each in models.items() if each.model.policy.is_paged] == ["llama"]
    assert llama.llama_model_n_swa(models["gemma3"].model.handle) == SLIDING_WINDOW
    assert llama.llama_model_is_hybrid(models["lfm2"].model.handle)
    assert llama.llama_model_is_recurrent(models["mamba"].model.handle)


@pytest.mark.parametrize(("architecture", "bos"), [("llama", 0), ("gemma3", 1)])
def test_any_text_survives_the_vocabulary(tiny_model, architecture, bos):
    model = BareModel(tiny_model(architecture))
    text = "the 温度🌡️\n a <tool_call>"
    assert model.text(model.tokenize(text)) == text
    assert len(model.tokenize(" the<tool_call><|im_end|>")) == bos + 3
    assert llama.llama_vocab_is_eog(model.model.vocab, model.tokenize("<|im_end|>")[-1])


def test_the_template_renders_a_tool_exchange(tiny_model):
    call = {"function": {"name": "dim", "arguments": {"to": 3}}}
    messages = [
        {"role": "user", "content": "Dim it"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "done"},
    ]
    system, _, rest = (
        BareModel(tiny_model()).render(messages, tools=[{"name": "dim"}]).partition("<|im_end|>\n")
    )
    assert '<tools>\n{"name": "dim"}\n</tools>' in system
    assert rest == (
        "<|im_start|>user\nDim it<|im_end|>\n"
        "<|im_start|>assistant\n"
        '<tool_call>\n{"name": "dim", "arguments": {"to": 3}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\ndone\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    )


def test_options(tmp_path, tiny_model):
    path = tmp_path / "model.gguf"
    write_tiny_model(path, "llama")
    assert path.read_bytes() == tiny_model().read_bytes()
    write_tiny_model(path, "llama", seed=1, chat_template=None, add_bos=True, context=256)
    model = BareModel(path)
    assert (model.model.chat_template(), model.model.trained_context, len(model.tokenize("x"))) == (
        None,
        256,
        2,
    )
    assert model.greedy([70, 71], 8) != BareModel(tiny_model()).greedy([70, 71], 8)
