"""`llmuxctl pull`, with a store of its own and a stand-in for the hub on a loopback port."""

import hashlib
import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from llmuxd.daemon.storage.model_store import default_model, models_directory
from llmuxd.protocol.limits import MIB
from llmuxd.tools.pull.catalog import RECIPES, best_fitting
from llmuxd.tools.pull.fetch import pull_recipe, workspace
from support.checkpoint import Checkpoint
from support.daemon import wait_until

GGUF = b"GGUF" + bytes(range(256)) * 400


class Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests += 1
        self.server.asked_for.add(self.path.rpartition("/")[2])
        body = self.server.files.get(self.path.rpartition("/")[2], b"")
        self.send_response(200 if body else self.server.status_of_others)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.server.commit)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.wfile.write(body[:1000])
        self.server.half_sent |= bool(body)
        if body:
            self.server.may_finish.wait(60)
        self.wfile.write(body[1000:])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.half_sent, server.may_finish = 0, False, threading.Event()
    server.files, server.status_of_others = {"model.gguf": GGUF, "page.gguf": b"<html>"}, 404
    server.commit, server.asked_for = RECIPES["granite"].revision, set()
    server.may_finish.set()
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("LLMUXD_MODELS", str(tmp_path / "models"))
    yield server
    server.shutdown()
    server.server_close()


def command(*arguments, prelude=""):
    program = f"import sys; {prelude}from llmuxd.tools.ctl.main import main; sys.exit(main())"
    return [sys.executable, "-c", program, "pull", *arguments]


def pull(*arguments, prelude=""):
    return subprocess.run(command(*arguments, prelude=prelude), capture_output=True, text=True)


def put_in_store(name):
    path = models_directory() / RECIPES[name].file_name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(GGUF)
    return path


@pytest.mark.parametrize(
    ("mib", "name"), [(16000, "granite"), (400, "granite"), (320, "smollm2"), (200, "smollm2-q4")]
)
def test_the_best_model_that_fits_is_chosen(mib, name):
    assert best_fitting(mib * MIB).name == name


def test_a_pulled_model_needs_no_network_and_the_last_is_the_default(hub):
    smol, granite = put_in_store("smollm2"), put_in_store("granite")
    assert default_model() is None
    assert pull("--memory", "320M").stdout == f"{smol}\n"
    assert default_model() == smol
    assert json.loads(pull("Granite", "--json").stdout) == {"path": str(granite), "bytes": len(GGUF)}
    assert pull_recipe(RECIPES["smollm2"]) == smol  # as the tests do
    assert pull("--no-default", "smollm2").stdout == f"{smol}\n"
    assert default_model() == granite
    assert hub.requests == 0
    granite.unlink()
    assert default_model() is None


def test_a_killed_pull_leaves_no_model_and_the_next_finishes(hub):
    hub.may_finish.clear()
    with subprocess.Popen(command("someone/some-model", "q4/model.gguf"), stderr=subprocess.DEVNULL) as first:
        wait_until(lambda: hub.half_sent)
        first.kill()
    hub.may_finish.set()
    target = models_directory() / "someone/some-model/q4/model.gguf"
    assert not target.exists() and default_model() is None
    assert pull("someone/some-model", "q4/model.gguf").stdout == f"{target}\n"
    assert default_model().read_bytes() == GGUF
    assert os.listdir(target.parent) == ["model.gguf"]


def test_a_second_pull_says_that_it_waits_for_the_first(hub):
    with workspace(models_directory() / "other.gguf"):
        second = subprocess.Popen(command("a/b", "model.gguf"), stderr=subprocess.PIPE, text=True)
        assert "Waiting for another pull" in second.stderr.readline() and hub.requests == 0
    second.communicate()
    assert default_model().read_bytes() == GGUF


def test_the_english_cut_says_so_and_is_only_suggested(hub):
    smol, english = put_in_store("smollm2"), put_in_store("granite-en")
    unnamed, named = pull("--memory", "320M"), pull("granite-en")
    assert unnamed.stdout == f"{smol}\n" and "If English is enough" in unnamed.stderr
    assert named.stdout == f"{english}\n" and "for English only" in named.stderr
    assert "granite-en (English only)" in " ".join(pull("--help").stdout.split())


def publish(hub, checkpoint, directory, commit):
    """As the repository called "tuned", of any owner."""
    hub.files = {path.name: path.read_bytes() for path in checkpoint.save(directory, shards=2).iterdir()}
    listing = {"id": "a/tuned", "sha": commit, "siblings": [{"rfilename": name} for name in hub.files]}
    hub.files["tuned"], hub.commit = json.dumps(listing).encode(), commit
    hub.asked_for.clear()


def test_a_repository_is_converted_and_its_weights_are_fetched_only_when_needed(hub, tmp_path):
    target = models_directory() / "tuned.gguf"
    publish(hub, Checkpoint(), tmp_path / "repository", "1" * 40)
    assert pull("a/tuned").stdout == f"{target}\n"
    first = target.read_bytes()
    hub.asked_for.clear()
    assert "up to date" in pull("a/tuned").stderr
    assert not any(name.endswith(".safetensors") for name in hub.asked_for)
    publish(hub, Checkpoint(hidden_act="gelu"), tmp_path / "repository", "2" * 40)
    assert "hidden_act" in pull("a/tuned").stderr
    publish(hub, Checkpoint(seed=1), tmp_path / "repository", "3" * 40)
    assert "made from a/tuned" in pull("b/tuned").stderr
    assert not any(name.endswith(".safetensors") for name in hub.asked_for)
    assert target.read_bytes() == first
    assert pull("a/tuned").returncode == 0 and target.read_bytes() != first


NO_BACKOFF = "import time; time.sleep = lambda seconds: None; "


@pytest.mark.parametrize("missing", ["tokenizer.json", "chat_template.jinja"])
def test_an_interrupted_pull_that_is_repeated_offline_names_the_network(hub, missing):
    hub.files = {name: b"{}" for name in RECIPES["granite"].files if name != missing}
    hub.status_of_others = 500
    interrupted = pull("granite", prelude=NO_BACKOFF).stderr.splitlines()[-1]
    assert "500" in interrupted and "network" not in interrupted
    hub.shutdown()
    hub.socket.shutdown(socket.SHUT_RDWR)  # keeps the port, and refuses connections to it
    failed = pull("granite", prelude=NO_BACKOFF)
    assert failed.returncode == 1
    assert f"cannot download {missing} from ibm-granite/granite-4.0-350m: the network" in failed.stderr
    assert os.environ["HF_ENDPOINT"] in failed.stderr.splitlines()[-1]
    assert default_model() is None


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["llama"], 2, "granite, granite-en, smollm2, smollm2-q4"),
        (["granite", "--name", "mine"], 2, "are for converting a folder"),
        (["a/b"], 1, "a/b is not a folder here, and cannot be listed"),
        (["--memory", "100M"], 2, "no model fits in 100 MiB"),
        (["../up", "model.gguf"], 2, "OWNER/NAME"),
        (["a/b", "../../model.gguf"], 2, "not the name of a .gguf file"),
        (["a/b", "missing.gguf"], 1, "cannot download missing.gguf from a/b"),
        (["a/b", "page.gguf"], 1, "not a GGUF file"),
    ],
)
def test_a_failure_is_named_and_keeps_the_default(hub, arguments, code, cause):
    smol = put_in_store("smollm2")
    pull("smollm2")
    failed = pull("--json", *arguments)
    assert (failed.returncode, failed.stdout) == (code, "")
    assert cause in json.loads(failed.stderr.splitlines()[-1])["error"]["message"]
    assert default_model() == smol


def test_a_missing_extra_is_answered_with_the_command_that_installs_it(hub):
    failed = pull("smollm2", prelude="sys.modules['huggingface_hub'] = None; ")
    assert failed.returncode == 1
    assert f"{sys.executable} -m pip install gguf huggingface_hub" in failed.stderr
