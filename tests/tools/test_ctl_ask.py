import json
import subprocess

import pytest

from support.ctl import at_terminal, command, ctl
from support.daemon import wait_until

LAMP = {
    "type": "object",
    "properties": {"room": {"enum": ["küche", "hall"]}, "on": {"type": "boolean"}},
    "required": ["room", "on"],
    "additionalProperties": False,
}
ENDLESS = ("--temperature", 0, "--max-tokens", 100_000)


@pytest.fixture
def schema_file(tmp_path):
    def write(schema, encoding="utf-8"):
        path = tmp_path / "schema.json"
        path.write_text(json.dumps(schema, indent=1, ensure_ascii=False), encoding, newline="\r\n")
        return path

    return write


def test_it_prints_the_answer_and_nothing_else(daemon):
    words = ("ask", "--temperature", 0, "What is the capital", "of France?")
    plain, as_json = ctl(daemon.socket, *words), ctl(daemon.socket, "--json", *words)
    assert (plain.returncode, plain.stderr) == (0, "")
    assert "Paris" in plain.stdout
    assert plain.stdout.endswith("\n")
    assert "Paris" in json.loads(as_json.stdout)["text"]


def test_piped_text_is_cleaned_and_comes_before_the_question(daemon):
    words = ("ask", "--session", "piped", "--system", "Be brief.", "--max-tokens", 1, "Why?")
    asked = ctl(daemon.socket, *words, stdin="\ufeffline 1\r\nbad \udcff\r\n")
    assert asked.returncode == 0
    assert "--max-tokens" in asked.stderr
    with daemon.client() as client:
        session = client.open(name="piped")
        assert [said["text"] for said in session.history()[:2]] == ["Be brief.", "line 1\nbad \ufffd\n\nWhy?"]
        session.close()


def test_endless_input_is_refused(daemon):
    with open("/dev/zero") as zeros:
        asked = subprocess.run(command(daemon.socket, "ask"), stdin=zeros, capture_output=True, timeout=60)
    assert asked.returncode == 2
    assert b"limit of 131072 bytes" in asked.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((), "nothing to ask"),
        (("hi", "--max-tokens", 0), "max_tokens"),
        (("hi", "--seed", 2**70), "invalid_request"),
        (("hi", "--timeout", "nan"), "--timeout"),
        (("hi \udcff",), "invalid utf8"),
        (("hi", "--choose", "a,,b"), "--choose"),
        (("hi", "--choose", "a,b", "--seed", 1), "--seed"),
        (("hi", "--schema", "no-such-file"), "no-such-file"),
        (("hi", "--schema", "/dev/zero"), "limit"),
    ],
)
def test_bad_input_is_named(daemon, words, cause):
    asked = ctl(daemon.socket, "ask", *words)
    assert (asked.returncode, asked.stdout) == (2, "")
    assert cause in asked.stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [("{\n'a': 1}", "line 2"), ("[]", "JSON object"), ("[" * 50_000, "not valid"), ('{"not": {}}', "not")],
    ids=["syntax", "array", "deep", "keyword"],
)
def test_a_bad_schema_is_named(daemon, tmp_path, content, cause):
    (tmp_path / "bad.json").write_text(content)
    asked = ctl(daemon.socket, "ask", "hi", "--schema", tmp_path / "bad.json")
    assert (asked.returncode, asked.stdout) == (2, "")
    assert cause in asked.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_schema_shapes_the_answer_and_is_shown_to_the_model(daemon, schema_file, encoding):
    def ask(*words):
        return json.loads(ctl(daemon.socket, "ask", "Hall light on", *words).stdout)

    answer = ask("--schema", schema_file(LAMP, encoding))
    assert answer.keys() == {"room", "on"}
    assert answer["room"] in ("küche", "hall")
    shown, bare = ask("--json", "--schema", schema_file(LAMP)), ask("--json", "--max-tokens", 1)
    assert shown["usage"]["prompt_tokens"] > bare["usage"]["prompt_tokens"] + 20


@pytest.mark.parametrize("as_json", [(), ("--json",)])
@pytest.mark.parametrize(("cut", "code"), [(("--max-tokens", 3), 7), (("--timeout", 0.3), 6)])
def test_unfinished_json_is_never_printed(daemon, schema_file, as_json, cut, code):
    long = {"type": "array", "items": {"enum": ["begun", "BEGUN"]}, "minItems": 500}
    words = ("ask", "hi", "--schema", schema_file(long), "--max-tokens", 2000, *cut, *as_json)
    asked = ctl(daemon.socket, *words)
    assert (asked.returncode, asked.stdout) == (code, "")
    assert "begun" not in asked.stderr.lower()


def test_choose_prints_one_option(daemon):
    words = ("ask", "What is the capital of France?", "--choose", "Zzyzx, Paris")
    assert ctl(daemon.socket, *words).stdout == "Paris\n"
    scored = json.loads(ctl(daemon.socket, *words, "--json").stdout)
    assert (scored["index"], sum(scored["probabilities"])) == (1, pytest.approx(1))


def test_escape_sequences_reach_a_pipe_but_not_a_terminal(daemon, schema_file):
    words = ("ask", "hi", "--choose", "\x1b[2Ja,\x1b[2Jb")
    assert ctl(daemon.socket, *words).stdout.startswith("\x1b[2J")
    with at_terminal(daemon.socket, *words) as (_, terminal):
        assert terminal.expect(b"\n").startswith(rb"\u001b[2J")


def test_arguments_and_output_are_utf8_under_an_ascii_locale(daemon):
    asked = ctl(daemon.socket, "ask", "küche", "--choose", "温a,温b", env={"LC_ALL": "C", "PYTHONUTF8": "0"})
    assert (asked.returncode, asked.stdout[:1]) == (0, "温")


def test_a_closed_pipe_ends_it_quietly_and_stops_the_turn(start_daemon, tiny_model):
    daemon = start_daemon(tiny_model())
    words = command(daemon.socket, "ask", "hi", *ENDLESS)
    with subprocess.Popen(
        words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as ask:
        ask.stdout.close()
        assert (ask.stderr.read(), ask.wait()) == (b"", 141)
    with daemon.client() as client:
        wait_until(lambda: client.status()["sessions"]["open"] == 0)


def test_an_operator_can_abort_it(daemon):
    words = command(daemon.socket, "ask", "Read this. " * 300)
    with (
        subprocess.Popen(words, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as ask,
        daemon.client() as client,
    ):
        busy = wait_until(
            lambda: [s for s in client.sessions() if s["pid"] == ask.pid and s["state"] != "idle"]
        )
        assert ctl(daemon.socket, "abort", busy[0]["session"]).stdout == "turns aborted: 1\n"
        assert b"aborted" in ask.stderr.read()
    assert ask.returncode == 7


def test_another_system_prompt_for_a_stored_session_says_what_to_do(daemon):
    with daemon.client() as client:
        session = client.open("One.", name="mismatch")
        refused = ctl(daemon.socket, "ask", "--session", "mismatch", "--system", "Two.", "Hi")
        session.close()
    assert refused.returncode == 2
    assert "--system differs" in refused.stderr and f"llmuxctl close {session.id}" in refused.stderr


def test_a_stored_schema_keeps_unfinished_json_from_being_printed(start_daemon, tiny_model, schema_file):
    socket = start_daemon(tiny_model()).socket
    assert ctl(socket, "ask", "hi", "--session", "lamp", "--schema", schema_file(LAMP)).returncode == 0
    asked = ctl(socket, "ask", "again", "--session", "lamp", "--max-tokens", 3)
    assert (asked.returncode != 0, asked.stdout) == (True, "")


def test_a_number_that_was_moved_to_a_bound_is_reported(daemon, schema_file):
    schema = {"properties": {"sum": {"type": "integer", "minimum": 10**12}}, "required": ["sum"]}
    asked = ctl(daemon.socket, "ask", "What is 2 + 2?", "--schema", schema_file(schema))
    assert json.loads(asked.stdout) == {"sum": 10**12}
    assert "/sum" in asked.stderr
