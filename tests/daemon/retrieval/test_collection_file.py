"""What collections survive: restarts, changes of model, later releases and damage."""

import contextlib
import os
import random
import re
import shutil
import sqlite3
from pathlib import Path

import pytest

from llmuxd.daemon.storage.collection_store import Collection, CollectionStore
from support.daemon import wait_until
from support.retrieval import EXAMPLES, PASSAGES, UNSEEN, classify, counts, found, notes, put, write_minilm
from support.tiny_daemon import restart
from support.wire import Wire

# Every release must open it: never write it again.
VERSION_1 = Path(__file__).parents[2] / "fixtures/collections-v1/collections.db"


def sql(directory, query, *arguments):
    with contextlib.closing(sqlite3.connect(directory / "collections.db")) as db, db:
        return db.execute(query, arguments).fetchall()


def assert_routes(wire, name):
    assert {text: classify(wire, name, text)["label"] for text in UNSEEN} == UNSEEN


def test_a_kill_loses_nothing_and_the_same_put_then_costs_nothing(start):
    daemon, wire = start()
    assert counts(wire) == {} and not list(daemon.state_dir.glob("collections*"))
    put(wire, "a", EXAMPLES + PASSAGES)
    wire.call("collection.remove", name="a", ids=["lens"])
    before = classify(wire, "a", "Play a rock album")
    written = {path: path.stat().st_mtime_ns for path in daemon.state_dir.glob("collections*")}
    assert all(path.stat().st_mode & 0o077 == 0 for path in written)
    wire = restart(daemon)
    assert put(wire, "a", EXAMPLES + PASSAGES[::2], replace=True) == {"count": 11, "embedded": 0}
    assert classify(wire, "a", "Play a rock album") == before
    assert {path: path.stat().st_mtime_ns for path in written} == written


def test_a_replaced_model_embeds_it_again_in_steps_that_are_kept(start):
    daemon, wire = start()
    put(wire, "a", notes(150) + PASSAGES)
    put(wire, "b", EXAMPLES)
    assert_routes(wire, "b")
    write_minilm(daemon.options["model"], altered=True)
    request = wire.send("collection.search", name="a", text="lens", stream=1, priority="background")
    wait_until(lambda: sql(daemon.state_dir, "SELECT count(*) FROM vectors") > [(162,)])
    assert wire.call("cancel", stream=1) == {"aborted": 1}
    assert wire.result(request)["finish"] == "aborted"
    assert_routes(wire, "b")
    wire = restart(daemon)
    assert 0 < put(wire, "a", [])["embedded"] < 153
    assert found(wire, "a", "How do I clean the glass?")[0] == "lens"
    assert sql(daemon.state_dir, "SELECT count(*) FROM vectors") == [(162,)]


def test_another_model_takes_over_only_when_its_put_succeeds(start):
    daemon, wire = start()
    other = write_minilm(daemon.options["model_dir"] / "other.gguf", altered=True)
    put(wire, "a", [*EXAMPLES, {"id": "long", "text": "word " * 200}])
    error = wire.refusal("collection.put", name="a", items=[], model="other")
    assert (error["code"], error["id"], error["asked"], error["limit"]) == ("too_large", "long", 402, 256)
    assert wire.call("collection.list")["collections"][0]["model"] == "main"
    assert_routes(wire, "a")
    assert put(wire, "a", [{"id": "long", "text": "word"}], model="other") == {"count": 10, "embedded": 10}
    assert put(wire, "a", EXAMPLES)["embedded"] == 0
    assert wire.call("collection.list")["collections"][0]["model"] == "other"
    assert_routes(wire, "a")

    other.unlink()
    wire = restart(daemon)
    error = wire.refusal("collection.classify", name="a", text="Play")
    assert error["code"] == "not_found" and "put it with another `model`" in error["message"]
    assert put(wire, "a", [], model="main") == {"count": 10, "embedded": 10}
    assert_routes(wire, "a")


def test_format_1_opens_whole(minilm, wire, start, tmp_path):
    put(wire, "probe", [])
    ((fingerprint,),) = sql(minilm.state_dir, "SELECT fingerprint FROM collections")
    state = shutil.copytree(VERSION_1.parent, tmp_path / "state")
    # As if today's conversion of the model had written it, so that the stored vectors are what is tested.
    sql(state, "UPDATE collections SET uid = ?, fingerprint = ?", os.geteuid(), fingerprint)
    sql(state, "UPDATE vectors SET fingerprint = ?", fingerprint)
    _, wire = start(state_dir=state)
    assert counts(wire) == {"commands": 9, "manual": 3}
    assert_routes(wire, "commands")
    assert found(wire, "manual", "reset the device")[0] == "重置"
    assert put(wire, "commands", EXAMPLES) == {"count": 9, "embedded": 0}
    assert put(wire, "manual", PASSAGES) == {"count": 3, "embedded": 0}


def test_an_unusable_file_is_left_alone_and_chat_goes_on(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    wire, path, whole = Wire(daemon.socket), daemon.state_dir / "collections.db", VERSION_1.read_bytes()
    for content, cause in [(b"junk" * 999, "not a database"), (whole[:63] + b"\2" + whole[64:], "format 2")]:
        path.write_bytes(content)
        for method, params in [("list", {}), ("put", {"name": "a", "items": []})]:
            error = wire.refusal(f"collection.{method}", **params)
            assert error["code"] == "storage" and cause in error["message"] and str(path) in error["message"]
        assert path.read_bytes() == content
    wire = restart(daemon)
    assert wire.chat(wire.open(name="kitchen"), "hi")["text"]
    assert wire.refusal("collection.list")["code"] == "storage"
    path.unlink()
    assert counts(wire) == {}


def test_a_damaged_vector_fails_only_its_collection(minilm, wire):
    put(wire, "a", EXAMPLES)
    sql(minilm.state_dir, "UPDATE vectors SET vector = x'00' WHERE rowid = (SELECT max(rowid) FROM vectors)")
    put(wire, "b", EXAMPLES)
    for method in ("collection.search", "collection.classify"):
        assert wire.refusal(method, name="a", text="Play")["code"] == "storage"
    assert_routes(wire, "b")


@pytest.mark.parametrize("seed", range(2))
def test_no_removed_text_stays_in_the_file_however_its_rows_were_moved(tmp_path, seed):
    rng, store, live = random.Random(seed), CollectionStore(tmp_path), set()
    for step in range(40):
        collection = store.collections.get((0, "a")) or Collection(None, 0, "a", "model", False, b"1", 32)
        if step % 2:
            gone = rng.sample(sorted(live), 150)
            store.remove(collection, gone)
            live.difference_update(gone)
            stored = b"".join(path.read_bytes() for path in tmp_path.glob("*.db*"))
            assert set(re.findall(r"<\d+/\d+>", stored.decode("latin-1"))) == live
        else:
            ids = [f"<{step}/{number}>" for number in range(200)]
            items = [{"id": id, "text": id + "." * rng.choice([5, 30, rng.randrange(9000)])} for id in ids]
            change = store.plan_put(collection, items, False)
            store.save(collection.after(change), change)
            live.update(ids)
    assert sql(tmp_path, "PRAGMA integrity_check") == [("ok",)]
    store.erase(store.collections[0, "a"])
    assert not re.search(rb"<\d+/\d+>", (tmp_path / "collections.db").read_bytes())


def test_beside_a_chat_model_it_keeps_its_model_when_a_second_one_arrives(start_daemon, tiny_model, tmp_path):
    daemon = start_daemon(tiny_model(), model_dir=tmp_path)
    wire = Wire(daemon.socket)
    assert wire.refusal("collection.put", name="a", items=EXAMPLES)["code"] == "not_found"
    write_minilm(tmp_path / "first.gguf")
    put(wire, "a", EXAMPLES)
    write_minilm(tmp_path / "second.gguf")
    wait_until(lambda: wire.response(wire.send("embed", texts=[]))[0])
    assert_routes(wire, "a")
    assert wire.refusal("collection.put", name="b", items=[])["known"] == ["first", "second"]
    assert wire.chat(wire.open(), "hi")["text"]
