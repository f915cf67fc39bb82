"""Embedding models: the daemon's vectors against sentence-transformers', and what is refused."""

import json
import string

import numpy as np
import pytest

from llmuxd.daemon.storage.model_store import default_model, models_directory
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB
from llmuxd.tools.pull.catalog import RECIPES, best_fitting
from llmuxd.tools.pull.fetch import pull_recipe
from support.checkpoint import Checkpoint, safetensors
from support.pulling import metadata, reference

TEXTS = [
    "Turn on the kitchen lights.",
    "SWITCH the Hallway LAMP oFF",
    "请把客厅的灯打开，谢谢。",
    "今天 WiFi 温度 25℃，ＡＢＣ１２３！",
    "Où est le café? Ünïcödé naïve Straße İstanbul, Tiếng Việt",
    "cafe\u0301 re\u0301sume\u0301",
    "great job 👍🏽🎉 ❤️ 👨‍👩‍👧 🇫🇷",
    "🌡️",
    "Wait... what?! “Quotes”, (brackets), a—dash; $5.99 + 3€ = ~9% #tag @me don't",
    "  leading,\ttabs\r\n\r\nlines\u00a0and\u2003wide\u3000spaces\u2028zero\u200bwidth\ufeff  ",
    "Включи свет. がぎぐ パン مَرْحَبًا",
    "",
    " \n",
    "The camera records while motion lasts, and stops a minute later. " * 7,
]
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def assert_agrees(daemon, published, texts):
    expected = published.encode(texts, normalize_embeddings=True)
    with daemon.client() as client:
        cosines = (np.array(client.embed(texts)) * expected).sum(axis=1)
        tokens = [client.call("embed", texts=[text])["usage"]["prompt_tokens"] for text in texts]
    assert tokens == [len(ids) for ids in published.tokenizer(texts)["input_ids"]]
    assert cosines.min() > 0.99, texts[cosines.argmin()]


@pytest.mark.parametrize("name", ["minilm", "minilm-multilingual"])
def test_vectors_agree_with_sentence_transformers(start_daemon, name):
    recipe = RECIPES[name]
    library = reference("sentence_transformers")
    published = library.SentenceTransformer(recipe.repository, revision=recipe.revision, device="cpu")
    daemon = start_daemon(pull_recipe(recipe), memory=recipe.least_memory_bytes)
    assert_agrees(daemon, published, TEXTS)
    with daemon.client() as client:
        assert client.hello()["context"] == published.max_seq_length


@pytest.mark.parametrize(("pooling", "lowers_case"), [("mean", True), ("cls", False), ("lasttoken", True)])
def test_a_folder_that_sentence_transformers_saves_now(folder, pull, start_daemon, pooling, lowers_case):
    torch, transformers, library = map(reference, ("torch", "transformers", "sentence_transformers"))
    torch.manual_seed(0)
    letters = string.ascii_letters + "é"
    words = [*SPECIALS, *letters, *(f"##{letter}" for letter in letters), "!"]
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 96}
    config = transformers.BertConfig(vocab_size=len(words) + 3, initializer_range=0.2, **sizes)
    plain = folder.with_name("plain")
    transformers.BertModel(config).half().save_pretrained(plain)
    vocabulary = {word: row for row, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, do_lower_case=lowers_case).save_pretrained(plain)
    published = library.SentenceTransformer(str(plain), device="cpu", prompts={"query": "query: "})
    published[1] = type(published[1])(64, pooling)
    published.max_seq_length = 40
    published.save(str(folder), create_model_card=False)

    path = pull(folder)
    assert metadata(path, "bert.context_length") == 40 and "'query: '" in pull.said
    assert_agrees(start_daemon(path), published.float(), ["Hello World!", "café", "a 7 b"])


class Encoder:
    """The least of an older sentence-transformers folder. Change it, and then save it."""

    def __init__(self):
        sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32}
        self.config = {"model_type": "bert", "vocab_size": 6, "max_position_embeddings": 32, **sizes}
        self.modules = [{"type": "models.Transformer", "path": ""}, {"type": "models.Pooling", "path": "1_P"}]
        self.pooling = {"pooling_mode_mean_tokens": True, "include_prompt": True}
        vocabulary = {text: row for row, text in enumerate([*SPECIALS, "a"])}
        flags = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], True)
        model = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
        self.tokenizer = {
            "model": model | {"vocab": vocabulary},
            "normalizer": {"type": "BertNormalizer", **flags},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {"cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        }
        self.files = {
            "config.json": self.config,
            "modules.json": self.modules,
            "1_P/config.json": self.pooling,
            "tokenizer.json": self.tokenizer,
            "tokenizer_config.json": {},
        }
        linears = "attention.self.query attention.self.key attention.self.value attention.output.dense"
        linears = [
            f"encoder.layer.0.{name}" for name in [*linears.split(), "intermediate.dense", "output.dense"]
        ]
        norms = ["embeddings", "encoder.layer.0.attention.output", "encoder.layer.0.output"]
        shapes = dict.fromkeys(linears, (32, 32)) | {f"{name}.LayerNorm": (32,) for name in norms}
        self.tensors = {f"{name}.weight": np.ones(shape) for name, shape in shapes.items()}
        self.tensors |= {f"{name}.bias": np.ones(32) for name in shapes}
        for name, rows in {"word": 6, "position": 32, "token_type": 2}.items():
            self.tensors[f"embeddings.{name}_embeddings.weight"] = np.ones((rows, 32))

    def save(self, directory):
        for name, content in self.files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_text(json.dumps(content))
        (directory / "model.safetensors").write_bytes(safetensors(self.tensors, "F32"))
        return directory


def test_it_is_the_default_only_until_there_is_a_chat_model(folder, pull):
    embedder = pull(Encoder().save(folder))
    assert default_model() == embedder
    chat = pull(Checkpoint().save(folder.with_name("chat")))
    (models_directory() / RECIPES["minilm"].file_name).write_bytes(embedder.read_bytes())
    pull(folder)
    pull("minilm")
    assert default_model() == chat


def test_pull_with_no_name_never_chooses_one():
    assert not best_fitting(2000 * MIB).embeds
    with pytest.raises(LlmuxdError, match="no model fits"):
        best_fitting(RECIPES["minilm"].least_memory_bytes)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it.files.pop("modules.json"), "no modules.json"),
        (lambda it: it.files.pop("1_P/config.json"), "no 1_P/config.json"),
        (lambda it: it.files.update({"modules.json": {"a": 1}}), "modules.json in"),
        (lambda it: it.files.update({"sentence_bert_config.json": {"max_seq_length": 0}}), "length is 0"),
        (lambda it: it.modules.append({"type": "models.Dense"}), "Pooling, Dense"),
        (lambda it: it.pooling.update(pooling_mode_max_tokens=True), "mean_tokens and max_tokens"),
        (lambda it: it.pooling.update(pooling_mode="max"), "pools by max"),
        (lambda it: it.config.update(model_type="mpnet"), "'mpnet'"),
        (lambda it: it.config.update(hidden_act="relu"), "'relu'"),
        (lambda it: it.config.update(position_embedding_type="relative_key"), "position_embedding_type"),
        (lambda it: it.config.update(num_hidden_layers=2), "lack encoder.layer.1."),
        (lambda it: it.config.update(vocab_size=5), "has 6 tokens"),
        (lambda it: it.tokenizer["model"].update(type="BPE"), "BPE kind"),
        (lambda it: it.tokenizer["model"]["vocab"].update(a=9), "without a gap"),
        (lambda it: it.tokenizer.update(normalizer=None), "otherwise than BERT"),
        (lambda it: it.tokenizer.update(post_processor=None), "at each end"),
        (lambda it: it.tokenizer.update(added_tokens=[{"id": 5, "content": "a", "special": False}]), "added"),
    ],
)
def test_what_would_give_other_vectors_is_refused(folder, refusal, change, cause):
    change(encoder := Encoder())
    assert cause in refusal(encoder.save(folder))
