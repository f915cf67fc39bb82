"""Putting, searching and removing, and the bounds on them."""

import math
import os

import pytest

from support.retrieval import EXAMPLES, PASSAGES, classify, counts, found, notes, put
from support.wire import Wire

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can connect as another user")


def buffered(wire):
    return wire.call("status")["memory"]["buffered_bytes"]


def test_search_gives_the_nearest_passages_with_their_cosines(wire):
    assert put(wire, "manual", PASSAGES) == {"count": 3, "embedded": 3}
    question = "How do I clean the glass?"
    hits = wire.call("collection.search", name="manual", text=question, limit=2)["hits"]
    asked, passage = wire.call("embed", texts=[question, PASSAGES[1]["text"]])["vectors"]
    assert hits[0] == PASSAGES[1] | {"score": pytest.approx(math.sumprod(asked, passage), abs=0.01)}
    assert len(hits) == 2 and hits[1]["score"] < hits[0]["score"] and hits[1]["label"] is None
    assert found(wire, "manual", "reset the device")[0] == "重置"
    assert wire.call("collection.list") == {"collections": [{"name": "manual", "model": "main", "count": 3}]}


def test_a_known_id_or_text_is_replaced_and_no_text_is_embedded_twice(wire):
    put(wire, "a", [{"id": "x", "text": "apples"}, {"text": "pears"}, {"text": "pears"}])
    assert put(wire, "a", [{"text": "apples", "label": "fruit"}]) == {"count": 2, "embedded": 0}
    (hit,) = wire.call("collection.search", name="a", text="apples", limit=1)["hits"]
    assert (hit["id"], hit["label"]) == ("x", "fruit")
    assert put(wire, "a", [{"id": "x", "text": "trains"}, {"text": "apples"}]) == {"count": 3, "embedded": 1}
    assert put(wire, "a", [{"id": "y", "text": "trains"}]) == {"count": 4, "embedded": 0}
    assert found(wire, "a", "railway", limit=2) == ["x", "y"]
    assert wire.call("collection.remove", name="a", ids=["x", "x", "unknown"]) == {"count": 3, "removed": 1}
    assert found(wire, "a", "railway", limit=1) == ["y"]
    assert put(wire, "a", [{"id": "z", "text": "pears"}], replace=True) == {"count": 1, "embedded": 0}
    assert found(wire, "a", "railway") == ["z"]
    assert wire.call("collection.remove", name="a", ids=[]) == {"count": 1, "removed": 0}
    assert put(wire, "a", [], replace=True)["count"] == 0
    assert found(wire, "a", "railway") == []


def test_an_erased_collection_is_not_found_and_the_others_are_named(wire):
    put(wire, "kept", PASSAGES)
    put(wire, "gone", PASSAGES)
    assert wire.call("collection.remove", name="gone") == {"count": 0, "removed": 3}
    error = wire.refusal("collection.search", name="gone", text="lens")
    assert (error["code"], error["known"]) == ("not_found", ["kept"])


def test_a_put_that_fails_times_out_or_is_cancelled_changes_nothing(minilm, wire):
    put(wire, "a", notes(2))
    before = (minilm.state_dir / "collections.db").read_bytes()
    for name in ("a", "new"):
        error = wire.refusal("collection.put", name=name, items=[*notes(40), {"text": "word " * 300}])
        assert (error["code"], error["index"], error["asked"]) == ("too_large", 40, 302)
        assert "items[40].text" in error["message"]
        error = wire.refusal("collection.put", name=name, items=notes(2000), replace=True, timeout_ms=200)
        assert error["code"] == "timeout"
    request = wire.send("collection.put", name="a", items=notes(2000), stream=1, priority="background")
    assert found(wire, "a", "note 1") == ["1", "0"]
    assert wire.call("cancel", stream=1) == {"aborted": 1}
    assert wire.result(request)["finish"] == "aborted"
    assert counts(wire) == {"a": 2}
    assert (minilm.state_dir / "collections.db").read_bytes() == before


def test_writes_that_are_sent_together_happen_in_order(wire):
    requests = wire.send_together(
        ("collection.put", {"name": "a", "items": notes(40)}),
        ("collection.remove", {"name": "a", "ids": ["7"]}),
        ("collection.put", {"name": "a", "items": notes(1, first=99)}),
    )
    assert [wire.result(request)["count"] for request in requests] == [40, 39, 40]


def test_cached_vectors_give_the_same_hits_and_go_at_sleep(wire):
    put(wire, "a", notes(700) + EXAMPLES)
    hits = found(wire, "a", "note 699", limit=100)
    assert hits[0] == "699" and len(set(hits)) == 100
    assert buffered(wire) > 700 * 384
    assert found(wire, "a", "note 699", limit=100) == hits
    classify(wire, "a", "Play a song")
    wire.call("sleep")
    assert buffered(wire) == 0
    assert found(wire, "a", "note 699", limit=100) == hits


@needs_root
def test_to_another_user_a_collection_does_not_exist(minilm, wire):
    put(wire, "shared name", EXAMPLES)
    with Wire(minilm.socket, uid=40_001) as other:
        assert counts(other) == {}
        for method, params in [("search", {"text": "a"}), ("classify", {"text": "a"}), ("remove", {})]:
            error = other.refusal(f"collection.{method}", name="shared name", **params)
            assert (error["code"], error["known"]) == ("not_found", [])
        assert put(other, "shared name", EXAMPLES[:1]) == {"count": 1, "embedded": 1}
        other.call("collection.remove", name="shared name")
    assert counts(wire) == {"shared name": 9}


@needs_root
def test_each_limit_refuses_and_leaves_another_user_room(start):
    limits = {"collection_items": 100, "collection_text_bytes": "1K", "collection_disk_bytes": "100K"}
    daemon, wire = start(collections=8, **limits)
    error = wire.refusal("collection.put", name="a", items=notes(101))
    assert (error["code"], error["asked"], error["limit"]) == ("too_large", 101, 100)
    assert wire.refusal("collection.put", name="a", items=[{"text": "a" * 1025}])["limit"] == 1024
    error = wire.refusal("collection.put", name="a", items=[{"text": f"{n} " + "a" * 999} for n in range(99)])
    assert error["code"] == "too_large" and "collection_disk_bytes" in error["message"]
    put(wire, "a", notes(100))
    error = wire.refusal("collection.put", name="b", items=notes(40))
    assert (error["code"], error["share"], error["limit"]) == ("busy", "user", 102_400)
    for name in "bcdefg":
        put(wire, name, [])
    error = wire.refusal("collection.put", name="h", items=[])
    assert (error["code"], error["share"], error["limit"]) == ("busy", "user", 8)
    assert put(Wire(daemon.socket, uid=40_001), "theirs", notes(5))["count"] == 5
    assert put(wire, "a", notes(10), replace=True)["count"] == 10
    assert put(wire, "b", notes(40))["count"] == 40
