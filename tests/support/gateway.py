"""A gateway process for a test. It must end cleanly, having logged nothing."""

import contextlib
import http.client
import json
import subprocess
import sys
from pathlib import Path

import openai

from support.turns import CAPITAL

LLMUXCTL = Path(sys.executable).with_name("llmuxctl")
COMPLETIONS = "/v1/chat/completions"
RESPONSES = "/v1/responses"
QUESTION = {"model": "any", "messages": [{"role": "user", "content": CAPITAL}], "temperature": 0}


class Gateway:
    def __init__(self, port, pid):
        self.port = port
        self.pid = pid
        self.url = f"http://127.0.0.1:{port}/v1"

    def openai(self, key="none", max_retries=0):
        http_client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=max_retries, http_client=http_client)

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, payload, headers or {})
        return contextlib.closing(connection)

    def fetch(self, *request, **options):
        with self.send(*request, **options) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()


def launcher_after(prelude):
    program = f"import sys; {prelude}; from llmuxd.tools.ctl.main import main; sys.exit(main())"
    return sys.executable, "-c", program


@contextlib.contextmanager
def serving(daemon, *options, launcher=(LLMUXCTL,)):
    command = [*launcher, "--socket", daemon.socket, "gateway", "--port", "0", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            announcement = process.stderr.readline()
            assert "http://127.0.0.1:" in announcement
            yield Gateway(int(announcement.rsplit(":", 1)[1].split("/")[0]), process.pid)
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)
