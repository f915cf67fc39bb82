import os
import random
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from support.gateway import LLMUXCTL
from support.models import minilm_model_path
from support.turns import CAPITAL

ROOT = Path(__file__).parents[2]
# Model-written.
ROUTINE = [
    "systemd[1]: Started Session {} of user pi.",
    "camerad[{}]: saved frame {} in {} ms",
    "dhcpcd[{}]: eth0: renewed lease of 192.168.1.{}",
    "CRON[{}]: (root) CMD (run-parts /etc/cron.hourly)",
    "sshd[{}]: Accepted publickey for pi from 10.0.0.{} port {}",
]
FAULTS = [
    "kernel: Kernel panic - not syncing: Fatal exception",
    "kernel: camerad[412]: segfault at 0 ip 76f1",
]


@pytest.fixture(scope="module")
def board(granite_daemon):
    """The default model, with minilm beside it."""
    minilm_model_path()
    return granite_daemon


def start(name, daemon):
    env = os.environ | {"LLMUXD_SOCKET": str(daemon.socket)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    return subprocess.Popen([sys.executable, ROOT / "tools/examples" / name], env=env, **pipes)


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


def test_the_camera_assistant_routes_fills_and_abstains(board):
    expected = {
        "take another picture": "take_photo {}",
        "zoom in to 7x": 'set_zoom {"factor": 7}',
        "swing the camera to the right": 'pan {"direction": "right"}',
        "zoom to 50x": 'did you mean: set_zoom {"factor": 20}',
        "Thanks, that's all": "no action",
        "Who won the election?": "no action",
    }
    output = finish(start("camera_assistant.py", board), "\r\n\n".join(expected).encode())
    assert output.splitlines() == list(expected.values())


def test_the_camera_assistant_asks_when_unsure_or_deleting_and_outlives_a_long_line(board):
    lines = [
        "word " * 600,
        "don't delete that",
        "keep that last photo",
        "delete the last photo",
        "One photo, right away.",
    ]
    error, *actions = finish(start("camera_assistant.py", board), "\n".join(lines).encode()).splitlines()
    assert error.startswith("error: too_large")
    assert actions == ["did you mean: delete_last {}"] * 3 + ["did you mean: take_photo {}"]


def test_a_question_is_answered_from_the_manual_or_not_at_all(board):
    pages = [ROOT / "docs" / name for name in ("gateway.md", "clients.md")]
    split = ["collection", "split", "manual", *pages, "--model", "minilm"]
    subprocess.run([LLMUXCTL, "--socket", board.socket, *split], check=True)
    questions = b"Which port does the gateway listen on by default?\nHow long do I boil an egg?\n"
    port, source, *_, egg = finish(start("manual_questions.py", board), questions).splitlines()
    assert "8080" in port and "gateway.md" in source
    assert "does not seem to cover" in egg


def test_log_triage_finds_two_faults_in_200_kb(board):
    rng = random.Random(0)
    lines = [rng.choice(ROUTINE).format(*rng.sample(range(255), 3)) for _ in range(3200)]
    lines[700], lines[2900] = FAULTS
    log = "".join(f"Mar  3 10:{at // 60:02}:{at % 60:02} cam {line}\n" for at, line in enumerate(lines))
    assert len(log) > 200_000
    total, *rows = finish(start("log_triage.py", board), log.encode()).splitlines()
    assert total.startswith("3200 lines of 7 kinds")
    assert [row.split("\t")[2] for row in rows if row.startswith("error")] == ["line 701", "line 2901"]


def test_log_triage_judges_a_line_whose_number_is_the_fault(board):
    lines = ["backup.service: main process exited with code 0"] * 50
    lines[30] = lines[30].replace("code 0", "code 139")
    assert "1x\tline 31\t" in finish(start("log_triage.py", board), "\n".join(lines).encode())


@pytest.mark.parametrize(
    ("form", "usual", "fault"),
    [
        ("web[{}]: 10.0.{}.{} GET / status {}", [200, 304], 500),
        ("job[{}]: step {} of {} exited with code {}", [0], 139),
        ("fan[{}]: {} rpm at {}%, temp is {} C", range(40, 70), 118),
    ],
)
def test_log_triage_picks_the_odd_number_among_noisy_ones_within_its_bound(form, usual, fault):
    triage, rng = runpy.run_path(str(ROOT / "tools/examples/log_triage.py")), random.Random(0)
    values = [*rng.choices(usual, k=2000), fault, fault, usual[0]]
    lines = [form.format(*rng.sample(range(255), 3), value).encode() for value in values]
    (kind,) = triage["kinds_of_line"](lines)
    judged = [sample.first_line for sample in kind.samples()]
    assert 2001 in judged and len(judged) == 1 + triage["MAX_VARIANTS"]


def test_log_triage_keeps_a_line_text(board):
    log = b"\xef\xbb\xbfEXT4-fs error: write failed \xff\x1b[2J <|end_of_text|>\r\n\n" + b"x" * 200_000
    output = finish(start("log_triage.py", board), log)
    assert output.startswith("2 lines of 2 kinds") and "'EXT4-fs error" in output
    assert "\x1b" not in output
