"""`llmuxctl pull FOLDER`, on tiny checkpoints."""

import json
import os
import shutil
import string
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode
from rich.progress import Progress

from llmuxd.daemon.runtime.engine.vocabulary import Vocabulary
from llmuxd.daemon.storage.model_store import default_model, models_directory
from llmuxd.protocol.errors import LlmuxdError
from llmuxd.protocol.limits import MIB
from llmuxd.tools.ctl.main import main
from llmuxd.tools.pull.architecture import read_architecture
from llmuxd.tools.pull.folder import Folder
from llmuxd.tools.pull.quantise import quantise
from llmuxd.tools.pull.sizing import QUANTISATIONS, choose_quantisation
from llmuxd.tools.pull.tokenizer import Token, Tokenizer
from support.bare_model import BareModel
from support.checkpoint import BYTE_LEVEL, GRANITE_4, MERGES, SCALES, Checkpoint
from support.pulling import metadata

EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
PROMPT = list(range(30, 250, 5))
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def assert_computes(path, expected, tolerance=0.01):
    assert np.std(BareModel(path).logits(PROMPT) - expected) < tolerance * np.std(expected)


def llama3_divisors():
    turns = 32 * 500 ** (-np.arange(16) / 16) / (2 * np.pi)
    return [1 if n > 4 else 8 if n < 1 else 1 / ((n - 1) / 3 + (4 - n) / 3 / 8) for n in turns]


LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("config", "saving", "rope"),
    [
        ({}, {}, ()),
        ({"tie_word_embeddings": False}, {"dtype": "F32", "shards": 3}, ()),
        ({"attention_bias": True, "mlp_bias": True, "head_dim": 64}, {"dtype": "F16"}, ()),
        ({"vocab_size": 320}, {}, ()),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50}}, {}, (50,)),
        ({"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 4}}, {}, (50, 4)),
        (
            {"rope_parameters": LLAMA3 | {"rope_type": "llama3", "rope_theta": 500}},
            {},
            (500, llama3_divisors()),
        ),
        (SCALES | {"model_type": "granite"}, {}, ()),
        (GRANITE_4, {"shards": 2}, ()),
    ],
)
def test_the_engine_computes_what_the_checkpoint_does(folder, pull, config, saving, rope):
    checkpoint = Checkpoint(**config)
    path = pull(checkpoint.save(folder, **saving), "--quantisation", "f16")
    assert_computes(path, checkpoint.logits(PROMPT, *rope))


@pytest.mark.parametrize("quantisation", QUANTISATIONS)
def test_every_quantisation_stays_close(folder, pull, quantisation):
    checkpoint = Checkpoint()
    path = pull(checkpoint.save(folder), "--quantisation", quantisation)
    assert gguf.LlamaFileType(metadata(path, "general.file_type")).name == f"MOSTLY_{quantisation}"
    assert_computes(path, checkpoint.logits(PROMPT), tolerance=0.6)


@pytest.mark.parametrize("head", ["copied", "trained", "alone"])
def test_a_tied_models_head_is_kept_only_if_it_differs(folder, pull, head):
    checkpoint = Checkpoint()
    checkpoint.tensors[HEAD] = checkpoint.tensors[EMBEDDING] * (-1 if head == "trained" else 1)
    expected = checkpoint.logits(PROMPT)
    if head == "alone":
        del checkpoint.tensors[EMBEDDING]
    path = pull(checkpoint.save(folder), "--quantisation", "F16")
    assert_computes(path, expected)
    assert ("output.weight" in [tensor.name for tensor in gguf.GGUFReader(path).tensors]) == (
        head == "trained"
    )


def test_the_daemon_serves_it_by_its_folders_name(folder, pull, start_daemon):
    path = pull(Checkpoint().save(folder.with_name("door bell (v2)")))
    assert path == default_model() == models_directory() / "door-bell-v2.gguf"
    with start_daemon(path).client() as client:
        assert client.tokenize("the the") == [257, 258]
        schema = {"enum": ["open", "shut"]}
        reply = client.generate([{"role": "user", "text": "Well?"}], json_schema=schema)
        assert json.loads(reply.text) in schema["enum"]


def split(pattern):
    step = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [step, BYTE_LEVEL | {"use_regex": False}]}


DIGITS = {"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}


@pytest.mark.parametrize(
    ("pre_tokenizer", "ignore_merges", "pieces"),
    [
        (BYTE_LEVEL, False, "1234|x|y"),
        (DIGITS, False, "1|2|3|4|x|y"),
        (split(WORDS), False, "123|4|x|y"),
        (split(WORDS), True, "123|4|xy"),
        (split(WORDS.replace("{1,3}", "")), False, "1|2|3|4|x|y"),
    ],
)
def test_text_is_split_as_tokenizer_json_says(folder, pull, pre_tokenizer, ignore_merges, pieces):
    checkpoint = Checkpoint(vocab_size=300)
    checkpoint.tokenizer["pre_tokenizer"] = pre_tokenizer
    checkpoint.tokenizer["model"] |= {"merges": list(map(" ".join, MERGES)), "ignore_merges": ignore_merges}
    checkpoint.tokenizer["model"]["vocab"]["xy"] = checkpoint.num_tokens
    model = BareModel(pull(checkpoint.save(folder)))
    assert [model.text([token]) for token in model.tokenize("1234xy")] == pieces.split("|")


def test_added_tokens_and_every_end_of_a_reply_survive(folder, pull):
    checkpoint = Checkpoint(vocab_size=268)
    checkpoint.tokenizer["added_tokens"] += [
        {"id": 257, "content": "the", "special": False},
        {"id": 266, "content": "<pan é>", "special": False},
        {"id": 267, "content": "gimbal", "special": False},
        {"id": 268, "content": "[PAD]", "special": True},
    ]
    checkpoint.settings["pad_token"] = {"content": "[PAD]"}
    checkpoint.files["generation_config.json"] = {"eos_token_id": [265, 2]}
    model = BareModel(pull(checkpoint.save(folder)))
    assert "'gimbal'" in pull.said and "eos_token_id 2 in generation_config.json" in pull.said
    assert model.tokenize("<pan é> the") == [266, 258] and model.text([263, 266]) == "<pan é>"
    assert Vocabulary(model.model).end_tokens == {264, 265}


def test_a_cut_keeps_what_json_needs_and_the_merges_on_the_way():
    common = [("Ġ", "c"), ("Ġc", "a"), ("Ġca", "p"), ("Ġ", "m"), ("Ġm", "a"), ("Ġma", "p"), ("Ġmap", "s")]
    filler = [("0", letter) for letter in string.ascii_letters]
    needed = [("a", "p"), ("c", "ap"), ("ap", "s")]  # "cap" is a token, and "maps" is "m" and "aps"
    needed += [('"', "}"), ('"}', "}")]
    merges = [*common, *filler, ("d", "o"), *needed, ("do", "g")]
    texts = [*bytes_to_unicode().values(), *map("".join, merges)]
    tokens = [Token(row, text, gguf.TokenType.NORMAL) for row, text in enumerate(texts)]
    cut = Tokenizer("gpt-2", tokens, merges, {}, False, "", []).cut(256 + len(common))
    assert cut.merges == [*common, *filler[:20], *needed]  # the next most common ones fill 32 rows
    assert [token.text for token in cut.tokens[256:]] == list(map("".join, cut.merges))


@pytest.mark.parametrize(("start", "has_bos"), [("{{ bos_token }}", True), ("", False)])
def test_the_template_file_wins_and_decides_on_bos(folder, pull, start, has_bos):
    checkpoint = Checkpoint()
    checkpoint.files["special_tokens_map.json"] = {"bos_token": {"content": "<|stop|>"}}
    single = [{"SpecialToken": {"id": "<|stop|>"}}, {"Sequence": {"id": "A"}}]
    checkpoint.tokenizer["post_processor"] = {"type": "TemplateProcessing", "single": single}
    template = checkpoint.files["chat_template.jinja"] = start + "Q: {{ messages[-1].content }}"
    model = BareModel(pull(checkpoint.save(folder)))
    assert model.model.chat_template() == template
    assert model.tokenize("the") == [265] * has_bos + [257]


def test_a_folder_is_converted_again_only_once_it_has_changed(folder, pull):
    path = pull(Checkpoint().save(folder))
    first = path.stat().st_ino
    assert pull(f"{folder}/.").stat().st_ino == first and "up to date" in pull.said
    weights, retrained = folder / "model.safetensors", Checkpoint(seed=1)
    times = weights.stat()
    retrained.save(folder)
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert pull(folder) == path and "replaced" in pull.said
    assert_computes(path, retrained.logits(PROMPT), tolerance=0.1)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    assert metadata(pull(folder), "tokenizer.chat_template") == "{{ messages[-1].content }}"
    size = path.stat().st_size
    assert pull(folder, "--quantisation", "Q4_0").stat().st_size < size
    assert sorted(os.listdir(models_directory())) == [".lock", "default", "tuned.gguf"]


def test_files_that_were_edited_on_windows_convert_the_same(folder, pull):
    checkpoint = Checkpoint()
    template = checkpoint.files["chat_template.jinja"] = "Q:\n{{ messages[-1].content }}"
    checkpoint.save(folder, shards=2)
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes()), indent=1), "utf-8-sig", newline="\r\n")
    (folder / "chat_template.jinja").write_text(template, "utf-8-sig", newline="\r\n")
    path = pull(folder, "--quantisation", "F16")
    assert metadata(path, "tokenizer.chat_template") == template
    assert_computes(path, checkpoint.logits(PROMPT))


def test_a_link_names_the_model_and_may_move_to_a_later_checkpoint(folder, pull, refusal, monkeypatch):
    monkeypatch.chdir(folder.parent)
    for steps, outcome in ((500, "is ready"), (1000, "was replaced")):
        folder.unlink(missing_ok=True)
        folder.symlink_to(Checkpoint(seed=steps).save(Path(f"runs/checkpoint-{steps}")))
        assert pull("tuned/").name == "tuned.gguf" and outcome in pull.said
    assert "such as checkpoint-1000" in refusal("tuned/..")


def test_a_running_daemon_serves_a_new_model_and_then_its_replacement(folder, pull, start_daemon):
    daemon = start_daemon(pull(Checkpoint().save(folder), "--name", "first"), model_dir=models_directory())

    def reply(model):
        with daemon.client() as client:
            question = [{"role": "user", "text": "Well?"}]
            return client.generate(question, model=model, temperature=0, max_tokens=16).text

    pull(Checkpoint(seed=1).save(folder))
    assert reply("tuned") != reply("first")
    pull(Checkpoint().save(folder))
    assert reply("tuned") == reply("first")


def test_no_other_model_is_overwritten_or_hidden(folder, pull, refusal):
    path = pull(Checkpoint().save(folder))
    other = Checkpoint(seed=1).save(folder.parent / "other/tuned")
    assert f"taken by {path}, made from {folder}" in refusal(other)
    assert pull(other, "--name", "second", "--no-default").name == "second.gguf" and default_model() == path
    for place in ("copied.gguf", "owner/repository/nested.gguf"):
        (models_directory() / place).parent.mkdir(parents=True, exist_ok=True)
        (models_directory() / place).write_bytes(b"GGUF")
        assert place in refusal(other, "--name", Path(place).stem)
    assert f"taken by {path}" in refusal(other, "--name", "Tuned")
    for name in ("Granite", "granite-4.0-350m-Q5_K_M"):
        assert "pull's own models" in refusal(other, "--name", name)
    for name in ("../up", ".hidden", "", "n" * 300):
        assert "cannot name a model" in refusal(other, "--name", name)
    assert pull(shutil.move(folder, folder.with_name("moved")), "--name", "tuned") == path


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt2"}, "architecture is 'gpt2', and only llama, granite"),
        ({"model_type": None}, "lacks 'model_type'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "not a causal language model"),
        ({"quantization_config": {"bits": 4}}, "already quantised"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "'yarn'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        (GRANITE_4 | {"layer_types": ["mamba", "attention"]}, "Mamba"),
        (GRANITE_4 | {"num_local_experts": 4}, "experts"),
        (GRANITE_4 | {"position_embedding_type": "nope"}, "position_embedding_type"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000"),
        ({"hidden_size": "64"}, "hidden_size is '64'"),
        ({"num_hidden_layers": 1}, "have model.layers.1."),
        ({"num_hidden_layers": 3}, "lack model.layers.2."),
        ({"tie_word_embeddings": False}, "lack lm_head.weight"),
        ({"num_key_value_heads": 2}, "k_proj.weight has the shape (32, 64)"),
        ({"vocab_size": 264}, "not resized"),
        ({"eos_token_id": [[1]]}, "config.json in"),
    ],
)
def test_a_configuration_that_would_convert_wrongly_is_refused(folder, refusal, config, cause):
    checkpoint = Checkpoint()
    checkpoint.config |= config
    assert cause in refusal(checkpoint.save(folder))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda it: it.tokenizer["model"].update(byte_fallback=True), "SentencePiece"),
        (lambda it: it.tokenizer.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda it: it.tokenizer.update(pre_tokenizer=split(r"\w+|\W")), "unknown pre-tokenizer"),
        (
            lambda it: it.tokenizer.update(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}),
            "prefix_space",
        ),
        (lambda it: it.tokenizer["added_tokens"][0].update(rstrip=True), "rstrip"),
        (lambda it: it.tokenizer["added_tokens"][2].update(content="the"), "same text"),
        (lambda it: it.tokenizer["model"]["vocab"].pop("the"), "merges to 'the'"),
        (lambda it: it.settings.pop("chat_template"), "no chat template"),
        (lambda it: it.settings.update(chat_template="{% if %}"), "template does not work"),
        (lambda it: it.settings.update(added_tokens_decoder={"265": {"content": "<new>"}}), "disagree"),
        (lambda it: it.settings.pop("eos_token"), "0 tokens that end a reply"),
        (lambda it: it.settings.update(eos_token="</s>"), "'</s>', is not in tokenizer.json"),
        (lambda it: it.files.pop("tokenizer.json"), "no tokenizer.json"),
        (lambda it: it.files.pop("config.json"), "no config.json"),
        (lambda it: it.files.update({"tokenizer.json": '{"model": {"vo'}), "cut short"),
        (lambda it: it.files.update({"config.json": "[]"}), "not a JSON object"),
        (lambda it: it.files.update({"adapter_model.safetensors": ""}), "PEFT adapter"),
        (lambda it: it.files.update({"model.safetensors": "version https://"}), "Git LFS"),
        (lambda it: it.files.update({"model.safetensors": ""}), "no whole safetensors header"),
        (lambda it: it.tensors.update({"a.lora_A.weight": it.tensors[NORM]}), "merge_and_unload"),
        (lambda it: it.tensors[NORM].fill(np.nan), "NaN"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_last_good_one_stays(folder, pull, refusal, change, cause):
    checkpoint = Checkpoint()
    pull(checkpoint.save(folder))
    shutil.rmtree(folder)
    change(checkpoint)
    assert cause in refusal(checkpoint.save(folder))


def test_missing_stale_and_foreign_weights_are_named(folder, pull, refusal):
    assert "is I8" in refusal(Checkpoint().save(folder, "I8"))
    assert "both model.safetensors and shards" in refusal(Checkpoint().save(folder, shards=2))
    (folder / "model.safetensors").unlink()
    shard = folder / "model-00002-of-00002.safetensors"
    os.truncate(shard, shard.stat().st_size - 1)
    assert f"{shard.name} in {folder} is damaged or cut short" in refusal(folder)
    shard.unlink()
    assert f"has no {shard.name}" in refusal(folder)
    shard.symlink_to("../blobs/0")
    assert f"{shard.name} in {folder} is a broken link" in refusal(folder)
    shard.unlink()
    assert pull(Checkpoint().save(folder)).exists()  # despite the index that is left over
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert ".bin weights" in refusal(folder)
    assert "is a file" in refusal(folder / "config.json")
    assert "no such folder" in refusal(folder / "absent")


def test_ctrl_c_while_quantising_keeps_the_last_model_and_no_large_file(folder, pull, monkeypatch):
    path = pull(Checkpoint().save(folder))
    before, update = path.read_bytes(), Progress.update

    def interrupt(bars, bar, **progress):
        if bars.tasks[0].description.startswith("Quantising"):
            raise KeyboardInterrupt
        update(bars, bar, **progress)

    with monkeypatch.context() as patched:
        patched.setattr(Progress, "update", interrupt)
        assert main(["pull", str(Checkpoint(seed=1).save(folder))]) == 130
    assert path.read_bytes() == before and not list(models_directory().glob(".*.partial/*"))
    assert pull(folder).read_bytes() != before


def test_a_disk_that_is_too_small_is_named_before_it_is_filled(folder, pull, monkeypatch, capsys):
    path = pull(Checkpoint().save(folder))
    before, weights = path.read_bytes(), Checkpoint(seed=1).save(folder) / "model.safetensors"
    room_for_one_copy = shutil.disk_usage(folder)._replace(free=weights.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room_for_one_copy)
    assert main(["pull", str(folder)]) == 1
    assert f"needs about 1 MiB of disk in {models_directory()}" in capsys.readouterr().err
    assert path.read_bytes() == before


def test_a_failure_to_quantise_gives_the_engines_reason(tmp_path):
    (tmp_path / "source").write_bytes(b"not a model")
    with pytest.raises(LlmuxdError, match=r"cannot quantise to .*failed to load model"):
        quantise(tmp_path / "source", tmp_path / "target", "Q8_0", print)


def test_the_quantisation_is_the_best_that_fits(folder, refusal):
    tiny = read_architecture(Folder.local(Checkpoint().save(folder)))
    sizes = {"layers": 28, "width": 1024, "feed_forward": 2048, "heads": 16, "kv_heads": 4, "head_size": 64}
    granite = replace(tiny, vocab_size=100_352, **sizes)
    assert [choose_quantisation(model, None) for model in (tiny, granite)] == ["Q8_0", "Q5_K_M"]
    assert [choose_quantisation(granite, mib * MIB) for mib in (600, 400, 350)] == ["Q8_0", "Q5_K_M", "Q4_0"]
    assert "does not fit in 20 MiB" in refusal(folder, "--memory", "20M")
