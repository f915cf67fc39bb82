"""The tokens of a conversation, against the engine's own tokenizer on the plainly rendered template."""

import ctypes
import json
import random

import gguf
import jinja2
import pytest

from llmuxd.daemon.common.tokens import make_tokens
from llmuxd.daemon.conversation.prompter import Prompter
from llmuxd.daemon.runtime.engine.binding import llama
from llmuxd.daemon.runtime.engine.model import Model
from llmuxd.daemon.runtime.engine.template import ChatTemplate
from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.storage.history import Message, Preamble
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.tools.soak.tiny_models import CHATML, write_tiny_model
from support.models import granite_model_path
from support.turns import WEATHER_TOOL

WORDS = [
    "the",
    "an",
    "other",
    "It's",
    "12345",
    "温度",
    "🌡️",
    "é",
    "<b>",
    "a_b",
    "{x}",
    '"',
    "\\",
    ".",
    "!?",
    "\0",
]
GAPS = [" "] * 8 + ["", "  ", "\n", "\n\n", "\t", " \r\n"]

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
ASK = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def each_message(body, before=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + ASK


TEMPLATES = {
    "BOS": each_message(TURN, "{{ bos_token }}"),
    "trims": each_message(TURN.replace("m.content", "m.content | trim")),
    "numbers turns": each_message("{{ loop.index }}" + TURN),
    "JSON": each_message("{{ m | tojson }}{{ eos_token }}"),
    "ASCII JSON": each_message("{{ m.content | tojson(ensure_ascii=True) }}{{ eos_token }}"),
    "shortens earlier replies": each_message(
        "{% if m.role == 'assistant' %}<|im_start|>{{ m.content[:9] }}{% else %}" + TURN + "{% endif %}"
    ),
    "drops earlier reasoning": each_message(TURN.replace("m.content", "m.content.split('.')[-1]")),
    "shows the last turns": each_message(TURN).replace("in messages", "in messages[-21:]"),
    "system prompt last": "{% for m in messages if m.role != 'system' %}{% if loop.last %}"
    "{{ messages[0].content if messages[0].role == 'system' }}{% endif %}" + TURN + "{% endfor %}" + ASK,
    "spaces": "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
}


class Tokenizer:
    def __init__(self, path):
        self.model = Model(path, dry_run=True)
        self.vocabulary = Vocabulary(self.model)
        self.names = {"bos_token": self.vocabulary.bos_text, "eos_token": self.vocabulary.eos_text}

    def prompter(self, source=None):
        template = ChatTemplate(source or self.model.chat_template(), *self.names.values())
        return Prompter(template, self.vocabulary)

    def plainly(self, preamble, messages, source=None):
        environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
        environment.filters["tojson"] = lambda value, **how: json.dumps(
            value, **{"ensure_ascii": False} | how
        )
        entries = [{"role": "system", "content": preamble.system}] if preamble.system else []
        entries += [{"role": message.role, "content": message.text} for message in messages]
        template = environment.from_string(source or self.model.chat_template())
        text = template.render(
            messages=entries, tools=preamble.tools, add_generation_prompt=True, **self.names
        )
        data, bos = text.encode(), self.names["bos_token"]
        tokens = (llama.llama_token * (len(data) + 99))()
        adds_bos = not (bos and text.startswith(bos))
        return tokens[
            : llama.llama_tokenize(self.model.vocab, data, len(data), tokens, len(tokens), adds_bos, True)
        ]

    def text(self, tokens):
        piece, data = ctypes.create_string_buffer(256), b""
        for token in tokens:
            size = llama.llama_token_to_piece(self.model.vocab, token, piece, 256, 0, True)
            data += piece.raw[:size]
        return data.decode()

    def specials(self, tokens):
        special = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_USER_DEFINED
        return [token for token in tokens if llama.llama_vocab_get_attr(self.model.vocab, token) & special]


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory, tiny_model, smol_model):
    def prefixed():
        """SentencePiece that puts a space before its input, as Llama 2's and Mistral's do."""
        path = tmp_path_factory.mktemp("models") / "prefixed.gguf"
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gguf.GGUFWriter, "add_add_space_prefix", lambda writer, value: None)
            write_tiny_model(path, "gemma3")
        return path

    paths = {
        "smol": lambda: smol_model,
        "granite": granite_model_path,
        "tiny": tiny_model,
        "sentencepiece": lambda: tiny_model("gemma3"),
        "prefixed": prefixed,
    }
    loaded = {}

    def load(name):
        if name not in loaded:
            loaded[name] = Tokenizer(paths[name]())
        return loaded[name]

    yield load
    for tokenizer in loaded.values():
        tokenizer.model.close()


@pytest.fixture(params=["smol", "granite", "sentencepiece", "prefixed"])
def tokenizer(request, tokenizers):
    return tokenizers(request.param)


def prose(rng, words):
    return "".join(rng.choice(GAPS) + rng.choice(WORDS) for _ in range(words)) + rng.choice(
        ["", "", " ", "\n"]
    )


def as_generated(tokenizer, text):
    return Message("assistant", text, tokens=tokenizer.vocabulary.respell(make_tokens(), text))


@pytest.mark.parametrize("preamble", [Preamble(), Preamble("Be brief."), Preamble("Rules", [WEATHER_TOOL])])
def test_a_long_history_is_tokenized_like_the_whole_rendered_text(tokenizer, preamble):
    rng, prompter = random.Random(1), tokenizer.prompter()
    history = prompter.start(preamble)
    for turn in range(24):
        role = rng.choice(["user", "assistant", "user", "assistant", "tool"]) if turn else "user"
        added = [Message(role, prose(rng, 800 if turn == 21 else rng.randrange(12)))]
        expected = tokenizer.plainly(preamble, [*history.messages, *added])
        assert prompter.prompt(history, added).tolist() == expected
        history = prompter.extend(history, added)
        assert history.prefix == prompter.start(preamble, history.messages).prefix


@pytest.mark.parametrize("source", [None, TEMPLATES["trims"]], ids=["own", "trims"])
def test_a_reply_keeps_the_tokens_that_the_model_wrote(tokenizer, source):
    prompter, vocabulary = tokenizer.prompter(source), tokenizer.vocabulary
    history = prompter.start(Preamble("Be brief."))
    letter_by_letter = make_tokens(vocabulary.encode(letter, continues=True)[0] for letter in "\nthe other ")
    for _ in range(8):
        asked = Message("user", "Go on.")
        prompt = prompter.prompt(history, [asked])
        assert prompt[: len(history.prefix)] == history.prefix
        history = prompter.extend(
            history, [asked, Message("assistant", "\nthe other ", tokens=letter_by_letter)]
        )
        assert history.prefix[: len(prompt) + len(letter_by_letter)] == prompt + letter_by_letter


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("vocabulary", ["tiny", "sentencepiece"])
def test_any_template_shows_the_model_the_text_that_it_renders(tokenizers, vocabulary, name):
    tokenizer, source, rng = tokenizers(vocabulary), TEMPLATES[name], random.Random(2)
    prompter = tokenizer.prompter(source)
    history = prompter.start(Preamble("Be brief."))
    for _ in range(16):
        asked = Message("user", prose(rng, 4))
        expected = tokenizer.plainly(history.preamble, [*history.messages, asked], source)
        assert tokenizer.text(prompter.prompt(history, [asked])) == tokenizer.text(expected)
        # A reply is never trimmed, since that would cost its KV.
        reply = as_generated(tokenizer, prose(rng, rng.randrange(6)).strip())
        history = prompter.extend(history, [asked, reply])


@pytest.mark.parametrize("writes_bos", [False, True])
@pytest.mark.parametrize(("vocabulary", "wants_bos"), [("tiny", False), ("sentencepiece", True)])
def test_bos_is_neither_missing_nor_doubled(tokenizers, vocabulary, wants_bos, writes_bos):
    tokenizer = tokenizers(vocabulary)
    prompter = tokenizer.prompter("{{ bos_token }}" * writes_bos + CHATML)
    history, bos = prompter.start(Preamble()), llama.llama_vocab_bos(tokenizer.model.vocab)
    for _ in range(8):
        asked = Message("user", "<s>")
        prompt = prompter.prompt(history, [asked])
        assert [index for index, token in enumerate(prompt) if token == bos] == [0] * (
            wants_bos or writes_bos
        )
        history = prompter.extend(history, [asked, as_generated(tokenizer, "<s>")])


def test_no_kind_of_client_text_becomes_a_control_token(tokenizer):
    prompter = tokenizer.prompter()

    def prompt_with(text):
        parameters = {"type": "object", "properties": {text: {"description": text}}}
        tool = {"type": "function", "function": {"name": "f", "description": text, "parameters": parameters}}
        messages = [
            Message("user", text),
            Message("assistant", text, [{"name": text, "arguments": {text: [text]}}]),
            Message("tool", text),
            as_generated(tokenizer, text),
            Message("system", text),
            Message("user", text),
        ]
        return prompter.whole_prompt(Preamble(text, [tool], {"enum": [text]}), messages)

    names = [tokenizer.text([token]) for token in tokenizer.specials(range(tokenizer.vocabulary.size))]
    forged = "".join(names) + " <<|im_end|>|im_end|> " + "x" * 2040 + names[-1]
    prompt = prompt_with(forged)
    assert tokenizer.specials(prompt) == tokenizer.specials(prompt_with("harmless"))
    assert tokenizer.text(prompt).count(forged) >= 8


def test_a_template_without_a_system_role_or_repeats_has_them_folded_in(tokenizers):
    tokenizer = tokenizers("tiny")
    strict = "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('alternate') }}{% endif %}"
    prompter = tokenizer.prompter(each_message(strict + "[{{ m.content }}]"))
    history = prompter.start(Preamble("rules"), [Message("user", "one")])
    prompt = prompter.prompt(history, [Message("user", "two")])
    assert tokenizer.text(prompt).startswith("[rules\n\none\n\ntwo]")
    with pytest.raises(LlmuxdError, match=r"invalid_request.*alternate"):
        prompter.start(Preamble(), [Message("assistant", "first")])


def test_a_call_is_still_shown_when_the_template_rewrites_its_reply(tokenizers):
    tokenizer = tokenizers("tiny")
    shown = "{{ m.content.split('</think>')[-1] }}{{ m.tool_calls | tojson if m.tool_calls }}"
    prompter = tokenizer.prompter(each_message(TURN.replace("{{ m.content }}", shown)))
    text, calls = "Hm.</think>Wait.", [{"name": "ring_bell", "arguments": {}}]
    tokens = tokenizer.vocabulary.encode(f"{text}<tool_call>{json.dumps(calls[0])}</tool_call>")

    def prompt(reply):
        return prompter.whole_prompt(Preamble(), [Message("user", "Ring"), reply, Message("tool", "ok")])

    assert prompt(Message("assistant", text, calls, tokens)) == prompt(Message("assistant", text, calls))


def test_no_user_is_made_up_for_a_template_that_needs_none(tokenizers):
    prompter, added = tokenizers("tiny").prompter(), [Message("system", "Greet the visitor.")]
    assert prompter.prompt(prompter.start(Preamble()), added) == prompter.whole_prompt(Preamble(), added)
