"""Stored KV is restored only into the model that computed it."""

import functools

import gguf
import pytest

from llmuxd.tools.soak.tiny_models import write_tiny_model


def tokens_kept_across(daemon, change):
    with daemon.client() as client:
        client.open(name="kept").chat("remember this " * 20, max_tokens=1)
    assert daemon.stop() == 0
    change()
    with daemon.start().client() as client:
        return client.open(name="kept").chat("and this", max_tokens=1).usage["cached_tokens"]


@pytest.mark.parametrize("is_changed", [False, True])
def test_every_shard_counts(start_daemon, tmp_path, monkeypatch, is_changed):
    monkeypatch.setattr(gguf, "GGUFWriter", functools.partial(gguf.GGUFWriter, split_max_tensors=8))
    for seed in (0, 1):
        write_tiny_model(tmp_path / f"{seed}.gguf", "llama", seed)
    (first, second, *_), others = (sorted(tmp_path.glob(f"{seed}-*.gguf")) for seed in (0, 1))
    kept = tokens_kept_across(start_daemon(first), lambda: is_changed and others[1].replace(second))
    assert kept == 0 if is_changed else kept > 100


def test_a_variable_that_the_engine_reads_counts(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    assert tokens_kept_across(daemon, lambda: daemon.env.update(LLAMA_ATTN_ROT_DISABLE="1")) == 0


@pytest.mark.parametrize(("kv_tokens", "is_kept"), [(768, True), (2048, False)])
def test_a_pool_that_changes_the_rotation_counts(start_daemon, tmp_path, monkeypatch, kv_tokens, is_kept):
    add_length = gguf.GGUFWriter.add_context_length

    def add_both(writer, length):
        add_length(writer, length)
        writer.add_rope_scaling_orig_ctx_len(1024)

    monkeypatch.setattr(gguf.GGUFWriter, "add_context_length", add_both)
    write_tiny_model(tmp_path / "long.gguf", "llama")
    daemon = start_daemon(tmp_path / "long.gguf", kv_tokens=512)
    assert (tokens_kept_across(daemon, lambda: daemon.options.update(kv_tokens=kv_tokens)) > 100) == is_kept
