"""Embedding, classifying and searching."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.alternation import alternate, fastest, speed_up
from llmuxd.tools.bench.peers import EMBEDDING_SETTINGS, EmbeddingServer, running
from llmuxd.tools.bench.results import Row, timing
from llmuxd.tools.bench.rig import Rig
from llmuxd.tools.evaluation.example_file import Example

_BATCH = 64
_SMALL_BOARD_BUDGET = 96 * MIB  # where Linux has 128 MB


def _items(examples: Sequence[Example]) -> list[dict[str, str]]:
    return [{"text": each.text, "label": each.answer} for each in examples]


def _texts(cases: Sequence[Example]) -> Iterator[str]:
    return itertools.cycle(case.text for case in cases)


def classify(rig: Rig, model: Path, examples: list[Example], cases: list[Example]) -> Iterator[Row]:
    labels = sorted({each.answer for each in examples if each.answer})
    texts = list(itertools.islice(_texts(cases), rig.size(41, 3)))
    with rig.daemon(model=model) as embedding, rig.daemon() as chatting:
        collection = embedding.client.collection("labels")
        collection.put(_items(examples))
        session = chatting.client.open(f"Which of these does the user ask for: {', '.join(labels)}?")
        times = alternate([collection.classify, lambda text: session.choose(text, labels)], texts)
    title = f"classify among {len(labels)} labels, over choose on {rig.model.stem}"
    yield speed_up(title, times[0], times[1], 8)


def embed(rig: Rig, model: Path, peer: Path, cases: list[Example]) -> Iterator[Row]:
    texts = _texts(cases)

    def requests(count: int, size: int) -> list[list[str]]:
        return [list(itertools.islice(texts, size)) for _ in range(count)]

    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(rig.daemon(model=model)).client.embed
        servers = {
            str(setting): stack.enter_context(
                running(EmbeddingServer(peer, replace(rig, model=model), setting))
            )
            for setting in EMBEDDING_SETTINGS[: rig.size(len(EMBEDDING_SETTINGS), 2)]
        }
        rivals = {setting: server.embed for setting, server in servers.items()}
        for what, size, rounds in (("one short text", 1, 100), (f"{_BATCH} short texts", _BATCH, 20)):
            best = fastest(rivals, requests(rig.size(rounds // 5, 1) + 1, size))
            times = alternate([ours, rivals[best]], requests(rig.size(rounds, 2) + 1, size))
            note = f"the best of {len(rivals)} settings was `{best}`"
            yield speed_up(f"embed {what}, over llama-server", times[0], times[1], 1, note)


def small_board(rig: Rig, model: Path, examples: list[Example], cases: list[Example]) -> Iterator[Row]:
    texts = list(itertools.islice(_texts(cases), _BATCH))
    with rig.daemon(model=model, memory=_SMALL_BOARD_BUDGET) as daemon:
        collection = daemon.client.collection("labels")
        collection.put(_items(examples))
        for text in texts:
            collection.classify(text)
        # Nearly its longest text, since buffers become resident only when they are used.
        daemon.client.embed([*texts, "the " * (daemon.hello["context"] - 2)])
        peak = daemon.peak_bytes()
    note = f"after a put of {len(examples)}, {_BATCH} classify calls, and an embed with its longest text"
    title = f"peak memory of the daemon with {model.stem} alone"
    yield Row(title, peak / MIB, "MiB", at_most=_SMALL_BOARD_BUDGET / MIB, note=note)


def search(rig: Rig, model: Path, cases: list[Example]) -> Iterator[Row]:
    count, texts = rig.size(5000, 100), _texts(cases)
    with rig.daemon(model=model) as daemon:
        collection = daemon.client.collection("passages")
        collection.put([{"text": f"{next(texts)} {number}"} for number in range(count)])

        def embed_alone(text: str) -> None:
            daemon.client.call("embed", texts=[text], encoding="float32")

        queries = list(itertools.islice(texts, rig.size(101, 4)))
        searching, embedding = alternate([collection.search, embed_alone], queries)
    beyond = [whole - part for whole, part in zip(searching, embedding, strict=True)]
    yield timing(f"search among {count:,} items, beyond embedding the query", beyond, at_most=5)
