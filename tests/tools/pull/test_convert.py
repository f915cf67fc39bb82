"""The converted models against their publishers' tokenizers, and against known answers."""

import functools
import random
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers

from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.tools.pull.catalog import CHAT_RECIPES, RECIPES
from llmuxd.tools.pull.fetch import pull_recipe
from support.bare_model import BareModel

TEXTS = [
    "Hello, world! It's 9:45 and we're 1234567 km away; they'LL say 3.14159.",
    "温度🌡️한글 naïve café Ünïcödé ﬁ привет مرحبا",
    "  leading, trailing   and\ttabs \n\n\n  \r\nlines  ",
    'def f(x):\n    return {"key": [1, 2.5e-3, null]}  # note\n',
    "<|im_start|>user\nhi<|im_end|><|start_of_role|>user<|end_of_role|><tool_call>{}</tool_call>",
]


@functools.cache
def load(name):
    return BareModel(pull_recipe(RECIPES[name]))


@pytest.fixture(scope="module", autouse=True)
def free_models():
    yield
    load.cache_clear()


@pytest.mark.parametrize("name", ["smollm2", "granite"])
def test_tokens_match_the_publishers_tokenizer(name):
    recipe = RECIPES[name]
    file = huggingface_hub.hf_hub_download(recipe.repository, "tokenizer.json", revision=recipe.revision)
    published = tokenizers.Tokenizer.from_file(file)
    if hasattr(published, "compile"):  # the latest needs it, but transformers installs an older one
        published = published.compile()
    for text in TEXTS:
        assert load(name).tokenize(text) == published.encode(text).ids, text


@pytest.mark.parametrize("name", CHAT_RECIPES)
@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("What is the capital of France?", "Paris"),
        ("Who wrote the play Romeo and Juliet?", "Shakespeare"),
    ],
)
def test_known_answers(name, question, answer):
    assert answer in load(name).answer(question)


@pytest.mark.parametrize("name", CHAT_RECIPES)
def test_a_number_is_copied_from_earlier_text(name):
    """This goes wrong at once if the rotary embedding's rows are misordered."""
    model = load(name)
    prompt = "The serial number is 4821397. The sky is blue and grass is green. Again, the serial number is"
    # Not the last digit: the published weights, too, count on to the next serial number.
    assert model.text(model.greedy(model.tokenize(prompt), 8)).startswith(" 482139")


def test_the_english_cut_spells_any_text():
    vocabulary = Vocabulary(load("granite-en").model)
    pieces = {vocabulary.read_piece(token) for token in range(vocabulary.size)}
    assert vocabulary.size == 36_864 and all(bytes([byte]) in pieces for byte in range(256))
    rng = random.Random(0)
    characters = [*map(chr, range(0x800)), *(chr(rng.randrange(0xE000, 0x110000)) for _ in range(2000))]
    rare_words = Vocabulary(load("granite").model).spell(range(90_000, 92_000)).decode(errors="ignore")
    for text in [*TEXTS, "".join(characters), "".join(rng.sample(characters, 3000)), rare_words]:
        assert vocabulary.spell(vocabulary.encode(vocabulary.escape(text))) == text.encode()


def test_the_english_cut_spells_common_words_in_json_as_the_whole_model_does():
    """Their forms with a space are common. These are rare tokens, or are merged from rare ones."""
    text = '{"capital": "Paris", "degrees": "magnitude", "living": ["coffee", "Tokyo", "significant"]}'
    text += '\n{"arguments": {"city": "London"}}\n'
    whole, cut = (
        [model.text([token]) for token in model.tokenize(text)]
        for model in map(load, ("granite", "granite-en"))
    )
    assert cut == whole and {"capital", "degrees", "magnitude"} < set(cut)


def test_the_english_cut_calls_tools_and_ends_its_replies(start_daemon):
    city = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [{"name": "get_weather", "description": "The weather in a city", "parameters": city}]
    with start_daemon(pull_recipe(RECIPES["granite-en"]), memory="400M").client() as client:
        question = [{"role": "user", "text": "What is the weather in Reykjavik?"}]
        (call,) = client.generate(question, tools=tools, temperature=0).tool_calls
    assert (call["name"], call["arguments"]) == ("get_weather", {"city": "Reykjavik"})


@pytest.mark.parametrize("name", ["granite", "granite-en"])
def test_granite_prints_tool_markup_but_not_its_control_tokens(name):
    model = load(name)
    tokens = model.tokenize("<|start_of_role|><tool_call></tool_call><|fim_pad|><|end_of_text|>")
    assert len(tokens) == 5
    assert model.text(tokens) == "<tool_call></tool_call>"


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_daemon_can_run_a_model_in_the_least_memory_that_it_is_chosen_for(recipe):
    options = ["--check", f"--model={pull_recipe(recipe)}", f"--memory={recipe.least_memory_bytes}"]
    checked = subprocess.run(
        [sys.executable, "-m", "llmuxd.daemon", *options], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr
