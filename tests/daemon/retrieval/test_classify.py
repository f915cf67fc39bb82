"""Routing by examples, on the real model, and the arithmetic under it."""

import random
from array import array

import numpy as np
import pytest

from llmuxd.daemon.retrieval.classifier import Classifier
from llmuxd.daemon.retrieval.examples import MOST_LABELS, gather
from llmuxd.daemon.runtime.engine.matrix import pack, unpack, zeros
from llmuxd.protocol.errors import LlmuxdError
from support.retrieval import COMMANDS, EXAMPLES, OFF_TOPIC, PASSAGES, UNSEEN, classify, put


def labels(wire, name, texts):
    return [classify(wire, name, text)["label"] for text in texts]


def test_unseen_commands_are_routed_and_off_topic_text_is_not(wire):
    put(wire, "a", EXAMPLES)
    assert labels(wire, "a", [*UNSEEN, *OFF_TOPIC]) == [*UNSEEN.values(), None, None, None]
    result = classify(wire, "a", "Play a rock album")
    scores = [entry["score"] for entry in result["ranking"]]
    assert {entry["label"] for entry in result["ranking"]} == set(COMMANDS)
    assert scores == sorted(scores, reverse=True)
    assert 0 < result["threshold"] < result["confidence"] == scores[0] <= 1


def test_a_given_threshold_replaces_its_own(wire):
    put(wire, "a", EXAMPLES)
    assert classify(wire, "a", OFF_TOPIC[0], threshold=0)["label"] in COMMANDS
    result = classify(wire, "a", "Play a rock album", threshold=0.99)
    assert (result["label"], result["threshold"], result["ranking"][0]["label"]) == (None, 0.99, "music")


@pytest.mark.parametrize(
    "items", [EXAMPLES[::3], EXAMPLES[:3], EXAMPLES[:1]], ids=["one each", "one label", "one"]
)
def test_few_examples_still_route_and_refuse(wire, items):
    put(wire, "a", items)
    assert labels(wire, "a", ["Make the hall light brighter", *OFF_TOPIC]) == ["lights", None, None, None]


def test_an_unlabelled_item_turns_away_what_is_like_it(wire):
    remark = "That is a beautiful lamp"
    put(wire, "a", EXAMPLES)
    assert labels(wire, "a", [remark]) == ["lights"]
    put(wire, "a", [{"text": "What a lovely lamp you have"}])
    assert labels(wire, "a", [remark, *UNSEEN]) == [None, *UNSEEN.values()]


def test_a_collection_without_labels_says_so(wire):
    put(wire, "a", PASSAGES[:1])
    assert "has none" in wire.refusal("collection.classify", name="a", text="battery")["message"]


DIMENSIONS = 100  # not a whole number of blocks


def near(rng, direction):
    vector = np.array([rng.gauss(value, 0.7) for value in direction])
    return array("f", vector / np.linalg.norm(vector))


def fit(rows):
    return Classifier(gather(pack(zeros(DIMENSIONS)), [(label, pack(v)) for label, v in rows], DIMENSIONS))


def directions(rng, count):
    return {str(label): [rng.gauss(0, 1) for _ in range(DIMENSIONS)] for label in range(count)}


def test_scores_and_threshold_are_those_of_kernel_ridge_regression_refitted_without_each_example():
    rng = random.Random(0)
    topics = directions(rng, 3)
    rows = [(label, near(rng, direction)) for label, direction in topics.items() for _ in range(5)]
    vectors = np.array([unpack(pack(vector), DIMENSIONS) for _, vector in rows])
    targets = np.repeat(np.eye(3), 5, axis=0)

    def expected(query, kept):
        def kernel(others):
            return np.expm1(2 * others @ vectors[kept].T) / np.expm1(2)

        return kernel(query) @ np.linalg.solve(kernel(vectors[kept]) + 0.1 * np.eye(sum(kept)), targets[kept])

    classifier, query = fit(rows), near(rng, topics["1"])
    scores = [score for _, score in sorted(classifier.rank(query))]
    assert scores == pytest.approx(expected(np.array(query), np.full(15, True)).clip(0, 1), abs=0.01)
    unseen = [expected(vectors[index], np.arange(15) != index).max() for index in range(15)]
    assert classifier.threshold == pytest.approx(0.05 + np.median(unseen) / 3, abs=0.005)


@pytest.mark.parametrize(
    "sizes", [[3000, 2, 1], [10] * 150, [2] * MOST_LABELS], ids=["lopsided", "many", "most"]
)
def test_more_examples_than_prototypes_lose_no_label(sizes):
    rng = random.Random(0)
    topics = directions(rng, len(sizes))
    classifier = fit(
        (label, near(rng, topics[label]))
        for label, size in zip(topics, sizes, strict=True)
        for _ in range(size)
    )
    best = [classifier.rank(near(rng, direction))[0] for direction in topics.values()]
    assert [label for label, score in best if score >= classifier.threshold] == list(topics)
    strangers = [classifier.rank(near(rng, direction))[0][1] for direction in directions(rng, 50).values()]
    assert sum(score < classifier.threshold for score in strangers) >= 40


def test_too_many_labels_are_refused():
    with pytest.raises(LlmuxdError, match="more than 256 labels"):
        fit((str(label), zeros(DIMENSIONS)) for label in range(MOST_LABELS + 1))
