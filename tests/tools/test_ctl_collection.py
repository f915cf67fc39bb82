"""llmuxctl collection, embed and eval --collection. The examples and the manuals are model-written."""

import json
import math
from pathlib import Path

import pytest

from support.ctl import at_terminal, ctl

EXAMPLES = """text,answer
turn on the kitchen light,lights
switch the lamp off,lights
dim the bedroom lights,Lights
play some jazz,music
skip this song,music
put on my playlist,music
thanks a lot,
"""
MANUAL = """# Camera
## Battery
A full charge takes two hours, and lasts for about 300 photographs.
## Network
Hold the round button for five seconds to join a wireless network.
## Cleaning
Wipe the lens with a dry cloth.
"""


@pytest.fixture
def socket(minilm_daemon):
    return minilm_daemon.socket


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_text(content, "utf-8-sig", newline="\r\n")
        return name

    return write


def result(socket, *words, **options):
    ran = ctl(socket, *words, "--json", **options)
    assert ran.returncode == 0, ran.stderr
    return json.loads(ran.stdout)


def test_examples_are_loaded_classified_evaluated_and_erased(socket, write):
    load = ("collection", "load", "home", write("home.csv", EXAMPLES))
    assert result(socket, *load) == {"count": 7, "embedded": 7, "given": 7}
    assert ctl(socket, *load).stdout == "home: put 7 examples, embedded 0, and holds 7\n"
    assert ctl(socket, "collection", "classify", "home", stdin="lights off\n").stdout == "lights\n"
    unlike = ctl(socket, "collection", "classify", "home", "who", "wrote", "Hamlet")
    assert (unlike.returncode, unlike.stdout, unlike.stderr[:13]) == (0, "", "none of these")

    cases = write("cases.csv", "text,answer\nlamp on,lights\nplay a song,lights\nwho wrote Hamlet,\n")
    found = result(socket, "eval", "--collection", "home", cases)
    assert found["confusions"] == [{"expected": "lights", "given": "music", "cases": 1}]
    assert found["none_of_these"] == {"cases": 1, "left_alone": 1}
    own = next(each for each in found["thresholds"] if each["threshold"] == found["threshold"])
    assert (own["wrong_caught"], own["wrong_kept"], own["right_kept"]) == (1, 1, 1)
    assert (
        result(socket, "eval", "--collection", "home", cases, "--threshold", 1)["with_answer"]["right"] == 0
    )

    fewer = write("fewer.csv", "text,answer\nskip this song,music\n")
    assert result(socket, "collection", "load", "home", fewer, "--replace")["count"] == 1
    assert "1  all-MiniLM-L6-v2-Q8_0  home" in ctl(socket, "collection", "list").stdout
    assert ctl(socket, "collection", "remove", "home").returncode == 2
    assert ctl(socket, "collection", "remove", "home", "--all").stdout == "home: removed 1, and is erased\n"
    assert ctl(socket, "collection", "classify", "home", "hello").returncode == 4


def test_a_file_of_calls_is_loaded_and_evaluated_with_a_warning(socket, write):
    calls = Path(__file__).parents[2] / "tools/examples/camera/examples.jsonl"
    result(socket, "collection", "load", "camera", calls)
    seen = write("seen.jsonl", "".join(calls.read_text().splitlines(True)[:3]))
    unseen = write("unseen.csv", "text,answer\nGrab a picture of this,take_photo\n")
    ran = ctl(socket, "eval", "--collection", "camera", seen, unseen)
    assert "100.0% (4 of 4)" in ran.stdout
    assert "3 of the cases are among the collection's items" in ran.stderr
    assert ctl(socket, "eval", "--collection", "camera", unseen).stderr == ""


def test_a_later_load_adds_no_rival_label_and_none_is_no_label(socket, write):
    def labels_after(rows, *options):
        result(socket, "collection", "load", "later", write("rows.csv", f"text,answer\n{rows}"), *options)
        ranking = result(socket, "collection", "classify", "later", "lamp")["ranking"]
        return sorted(each["label"] for each in ranking)

    result(socket, "collection", "load", "later", write("none.csv", "text,answer\nthanks,none\n"))
    assert labels_after("lamp on,Lights\n") == ["Lights"]
    assert labels_after("lamp off,lights\nplay jazz,music\n") == ["Lights", "music"]
    assert labels_after("lamp off,lights\n", "--replace") == ["lights"]


def test_split_says_how_many_passages_gave_way_to_a_document_of_the_same_path(socket, write):
    split = ("collection", "split", "same", write("README.md", MANUAL))
    assert result(socket, *split)["replaced"] == 0
    write("README.md", "The warranty lasts two years.")
    assert "replaced or removed 3 earlier ones, and holds 1" in ctl(socket, *split).stdout
    assert result(socket, "collection", "split", "same", write("b.md", MANUAL), "--replace")["replaced"] == 1


def test_a_document_is_searched_and_leaves_nothing_stale_when_it_shrinks(socket, write):
    other = write("other.txt", "The warranty lasts two years.")
    assert result(socket, "collection", "split", "manual", write("manual.md", MANUAL), other)["count"] == 4
    (hit,) = result(socket, "collection", "search", "manual", "--limit", 1, "connect to Wi-Fi")["hits"]
    assert (hit["id"], hit["text"].split("\n")[0]) == ("manual.md#2", "Camera > Network")
    write("manual.md", MANUAL.partition("## Network")[0])
    assert result(socket, "collection", "split", "manual", "./manual.md")["count"] == 2
    removed = ctl(socket, "collection", "remove", "manual", "other.txt#1", "unknown")
    assert removed.stdout == "manual: removed 1, and holds 1\n"


def test_passages_fit_the_model_however_many_tokens_are_asked_for(socket, write):
    document = write("手册.txt", "按住电源键等待指示灯闪烁" * 100)
    assert result(socket, "collection", "split", "long", document, "--max-tokens", 2000)["count"] == 5


def test_a_document_larger_than_a_request_is_put_in_parts(socket, write):
    split = ("collection", "split", "large", write("large.md", f"# Care\n{'Wipe the lens. ' * 25}\n" * 200))
    assert result(socket, *split)["count"] == 200
    assert "--replace is one request" in ctl(socket, *split, "--replace").stderr
    write("large.md", MANUAL)
    assert result(socket, *split)["count"] == 3


@pytest.mark.parametrize(
    ("action", "content", "cause"),
    [
        ("load", EXAMPLES + "skip this song,lights\n", "line 9: this text has another answer at bad, line 6"),
        ("load", EXAMPLES + "skip this song,music\n" + "word " * 600 + ",music\n", "bad, line 10: "),
        ("split", "%PDF-1.7", "not text or Markdown"),
        ("split", "\n", "is empty"),
    ],
    ids=["two answers", "too long", "PDF", "empty"],
)
def test_a_bad_file_is_named_and_stores_nothing(socket, write, action, content, cause):
    ran = ctl(socket, "collection", action, "bad", write("bad", content))
    assert ran.returncode == 2
    assert cause in ran.stderr
    assert "bad" not in [each["name"] for each in result(socket, "collection", "list")["collections"]]


def test_stored_text_does_not_command_the_terminal(socket, write):
    examples = write("escapes.csv", "text,answer\nhello \x1b[2J,\x1b[2Jend\n")
    result(socket, "collection", "load", "escapes", examples)
    for action in "search", "classify":
        with at_terminal(socket, "collection", action, "escapes", "hello [2J") as (process, terminal):
            terminal.expect(rb"\u001b[2Jend")
            if action == "search":
                terminal.expect(rb"hello \u001b[2J")
            assert process.wait(60) == 0
            assert b"\x1b[2J" not in terminal.seen


def test_embed_gives_a_vector_for_each_line(socket):
    lines = ctl(socket, "embed", stdin="a kitten\r\n\r\na tax return\r\n").stdout.splitlines()
    kitten, _, tax = map(json.loads, lines)
    (cat,) = result(socket, "embed", "a cat")["vectors"]
    assert math.hypot(*cat) == pytest.approx(1, abs=1e-3)
    assert math.sumprod(cat, kitten) > math.sumprod(cat, tax) + 0.3
