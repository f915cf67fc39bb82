import json
import os
import subprocess
import sys
from pathlib import Path

import jsonschema

from llmuxd.tools.examples.controller import SCHEMA
from llmuxd.tools.examples.log_triage import LABELS
from support.models import granite_model_path
from support.turns import CAPITAL

EXAMPLES = Path(__file__).parents[2] / "tools/examples"


def start(name, daemon):
    env = os.environ | {"LLMUXD_SOCKET": str(daemon.socket)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, EXAMPLES / name], env=env, **pipes)


def finish(process, typed):
    output = process.communicate(typed)[0].decode()
    assert process.returncode == 0
    return output


def test_the_voice_assistant_remembers_only_what_it_said(daemon):
    process = start("voice_assistant.py", daemon)
    process.stdin.write(b"Tell me a long story about a dragon.\n")
    heard = b"".join(process.stdout.read(1) for _ in range(5)).decode()
    spoken, rest = (heard + finish(process, f"{CAPITAL}\n".encode())).split(" [interrupted]\n")
    assert f"  assistant: {spoken!r}\n  user: {CAPITAL!r}\n" in rest
    assert "Paris" in rest


def test_the_controller_prints_one_valid_command_a_line(daemon):
    output = finish(start("controller.py", daemon), b"kitchen light off\r\n\nopen the garage door\n")
    first, second = map(json.loads, output.splitlines())
    jsonschema.validate([first, second], {"items": SCHEMA})


def test_log_triage_labels_every_line_and_keeps_it_text(daemon):
    log = b"eth0: link is up\nEXT4-fs error \xff\x1b[2J <|im_end|>\n" + b"x" * 200_000
    output = finish(start("log_triage.py", daemon), log)
    rows = [line.split("\t") for line in output.splitlines()]
    assert len(rows) == 3
    assert all(label in [*LABELS, "unsure"] and 0.33 <= float(share) <= 1 for label, share, _ in rows)
    assert "\x1b" not in output


def test_log_triage_tells_faults_from_routine_on_the_default_model(start_daemon):
    daemon = start_daemon(granite_model_path(), memory="420M")
    log = b"Started Daily apt upgrade.\nkernel panic - not syncing\nsegfault at 0 in camerad\n"
    output = finish(start("log_triage.py", daemon), log)
    assert [line.split("\t")[0] for line in output.splitlines()] == ["info", "error", "error"]
