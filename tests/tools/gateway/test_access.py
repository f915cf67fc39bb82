"""Who may use the gateway, and why it may refuse to start."""

import os
import subprocess

import openai
import pytest

from support.gateway import COMPLETIONS, LLMUXCTL, QUESTION, launcher_after, serving


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Host": "LocalHost:8080"}, 200),
        ({"Host": "[::1]:8080"}, 200),
        ({"Host": "[::1]"}, 200),
        ({"Host": "rebound.example:8080"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_a_web_page_cannot_drive_it(gateway, headers, expected):
    assert gateway.fetch(COMPLETIONS, QUESTION | {"max_tokens": 1}, headers)[0] == expected


def test_a_key_guards_every_path(daemon, tmp_path):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfsesame \r\n")
    with serving(daemon, "--key-file", tmp_path / "key") as gateway:
        with gateway.openai("sesam") as client, pytest.raises(openai.AuthenticationError):
            client.models.list()
        assert gateway.fetch("/metrics")[0] == 401
        assert gateway.fetch("/metrics", headers={"Authorization": "Bearer \xe9"})[0] == 401
        assert (
            gateway.fetch("/metrics", headers={"Authorization": "Bearer sesame", "Host": "board"})[0] == 200
        )


def refusal(daemon, *options, launcher=(LLMUXCTL,)):
    env = {name: value for name, value in os.environ.items() if name != "LLMUXD_GATEWAY_KEY"}
    command = [*launcher, "--socket", daemon.socket, "gateway", *options]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode
    [line] = done.stderr.splitlines()
    return line


def test_reasons_for_not_starting(daemon, gateway, tmp_path):
    (tmp_path / "empty").write_text("\n")
    assert "give a key" in refusal(daemon, "--host", "0.0.0.0", "--port", "0")
    assert "one line" in refusal(daemon, "--key-file", tmp_path / "empty", "--port", "0")
    assert "cannot listen" in refusal(daemon, "--port", str(gateway.port))
    launcher = launcher_after("sys.modules['aiohttp'] = None")
    assert "-m pip install 'aiohttp" in refusal(daemon, "--port", "0", launcher=launcher)
