"""`choose` computes each token once, and its usage says what it computed."""

import itertools

import gguf
import pytest

from llmuxd.daemon.conversation.choice import Chooser
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.runtime.kv.owners import Owner, OwnerKind
from llmuxd.tools.soak.tiny_models import write_tiny_model
from support.daemon import wait_until
from support.rig import Rig, text

# The tiny models spell a letter as a token.
PAIRS = [f"{first} {second}" for first, second in itertools.product("bcdfgjkl", "wxyz")]
NESTED = ["".join(letters) for letters in itertools.product("bc", "df", "gj", "kl")] + ["bd", "q"]
QUESTION = "wxyz " * 60


def measure(client, session, question, options):
    """The choice, and the tokens and the steps that the engine spent on it."""
    before = client.status()["scheduler"]
    choice = session.choose(question, options)
    after = client.status()["scheduler"]
    return choice, after["prompt_tokens"] - before["prompt_tokens"], after["steps"] - before["steps"]


def usage_of(client, session, question, options):
    return client.call("session.choose", session=session.id, text=question, options=options)["usage"]


@pytest.mark.parametrize(("options", "option_tokens", "most_steps"), [(PAIRS, 16, 5), (NESTED, 14, 10)])
def test_the_question_and_each_branch_are_computed_once(
    options, option_tokens, most_steps, start_daemon, tiny_model
):
    with start_daemon(tiny_model()).client() as client:
        session = client.open()
        _, plain, _ = measure(client, session, "b" + QUESTION, ["b", "c"])
        _, tokens, steps = measure(client, session, "c" + QUESTION, options)
        assert len(QUESTION) + option_tokens < tokens <= plain + option_tokens
        assert steps <= most_steps
        before = client.status()["scheduler"]["prompt_tokens"]
        usage = usage_of(client, session, "d" + QUESTION, options)
        assert usage["prompt_tokens"] - usage["cached_tokens"] == tokens
        assert client.status()["scheduler"]["prompt_tokens"] - before == tokens


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_walk_gives_the_odds_that_each_pair_gives_alone(architecture, start_daemon, tiny_model):
    with start_daemon(tiny_model(architecture)).client() as client:
        session = client.open()
        odds = session.choose("which?", NESTED).probabilities
        for index in range(0, 16, 2):
            alone = session.choose("which?", NESTED[index : index + 2]).probabilities
            assert odds[index] / (odds[index] + odds[index + 1]) == pytest.approx(alone[0], abs=0.02)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_the_history_is_computed_once_after_appends_and_after_a_restart(
    architecture, start_daemon, tiny_model
):
    daemon = start_daemon(tiny_model(architecture))

    def check(client, session):
        session.choose("first?", PAIRS)
        for question in ("second?", "third?", "third?"):
            assert measure(client, session, question, PAIRS)[1] < 50
        wait_until(lambda: session.info()["residence"] == "memory", seconds=5)

    with daemon.client() as client:
        session = client.open(name="router")
        for number in range(15):
            session.append("user", f"example {number}")
            session.append("assistant", PAIRS[number])
        check(client, session)
    daemon.kill()
    with daemon.start().client() as client:
        check(client, client.open(name="router"))


def test_sentencepiece_options_get_no_leading_space(tmp_path, monkeypatch):
    add_prefix = gguf.GGUFWriter.add_add_space_prefix
    monkeypatch.setattr(gguf.GGUFWriter, "add_add_space_prefix", lambda writer, _: add_prefix(writer, True))
    write_tiny_model(tmp_path / "spaced.gguf", "gemma3")
    model = Model(tmp_path / "spaced.gguf")
    vocabulary = Vocabulary(model)
    assert vocabulary.spell(vocabulary.encode("yes")) == b" yes"
    (point,) = Chooser(None, vocabulary).branch_points(["yes", "no", " maybe"])
    spelled = [vocabulary.spell([*point.path, token])[:1] for token in point.options_by_token]
    model.close()
    assert spelled == [b"y", b"n", b" "]


def test_a_recurrent_history_that_fills_the_pool_is_read_once():
    rig = Rig(cells=512, can_cut=False)
    job = rig.submit(text(1, 505), [], owner=Owner(OwnerKind.SESSION, 1), history_length=500)
    rig.run(lambda: job.computed_prompt > 505)
    rig.check_ledger()
    assert (job.computed_prompt, job.listener.outcomes) == (505, ["stop"])
