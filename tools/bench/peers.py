"""llama-server and Ollama as contenders, and the settings that llama-server is tried with."""

import base64
import contextlib
import http.client
import json
import os
import subprocess
import tempfile
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from llmuxd.protocol.limits import MIB
from llmuxd.tools.bench.http_driver import MODEL_NAME, HttpContender
from llmuxd.tools.bench.process import HANG_SECONDS, BenchError, Process
from llmuxd.tools.bench.rig import Rig

LEAST_CONTEXT = 1536  # the longest prompt of any workload, and an urgent turn beside it
_CONTEXT_STEP = 256
_GROWTH_BYTES = 6 * MIB  # what a workload adds to the peak that the probe finds


@dataclass(frozen=True)
class Setting:
    slots: int
    context: int
    cache_mib: int
    flags: str

    def __str__(self) -> str:
        return f"-np {self.slots} -c {self.context} -cram {self.cache_mib} {self.flags}"


SETTINGS = [
    Setting(1, 4096, 0, "-b 256 -ub 256"),
    Setting(4, 4096, 16, "-kvu -b 64 -ub 64 -fa on"),
    Setting(32, 10240, 0, "-kvu -b 64 -ub 64 -fa on -ctk q8_0 -ctv q8_0 -sps 0.8"),
    # For when a large vocabulary leaves no room for the first one's logit rows.
    Setting(1, 2048, 0, "-b 64 -ub 64 -fa on"),
]
# A step holds a text from each slot, and its attention costs the square of all their tokens.
EMBEDDING_SETTINGS = [
    Setting(slots, 256, 0, f"-kvu -b 256 -ub 256 -fa {flash}")
    for slots in (1, 4, 16, 64)  # it aborts unless they divide its step
    for flash in ("on", "off")
]
_SPECULATION = [
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 12",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 32",
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 --spec-ngram-mod-n-min 4 --spec-ngram-mod-n-max 24",
]


class LlamaServer(HttpContender):
    name = "llama-server"

    def __init__(self, program: Path, rig: Rig, setting: Setting) -> None:
        super().__init__()
        self.settings = str(setting)
        # More than it can hold: the shortest conversation has 300 tokens of its own, and 6 MiB of KV.
        self.conversations_kept = min(setting.slots, setting.context // 300) + setting.cache_mib // 6
        self._log = rig.work / f"llama-server-{self.port}.log"
        self._command = [
            program,
            "-m",
            rig.model,
            "-t",
            rig.threads,
            "--host",
            "127.0.0.1",
            "--port",
            self.port,
        ]
        # Unmapped, as in llmuxd: repacked weights would otherwise count twice against its memory.
        self._command += ["--load-mode", "none", *self.settings.split()]

    def start(self) -> None:
        self.process = Process(self._command, self._log)
        self.process.wait_until(lambda: self.answers("/health"))
        self._warm_up()

    def sleep(self) -> None:
        """It cannot be asked to, so its setting must come from `with_sleep`."""
        self.process.wait_until(lambda: bool((self.get("/props") or {}).get("is_sleeping")))


class EmbeddingServer(LlamaServer):
    """Asked in the way that costs it least: over one connection, for base64."""

    def __init__(self, program: Path, rig: Rig, setting: Setting) -> None:
        super().__init__(program, rig, setting)
        self._command.append("--embeddings")
        self._connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_SECONDS)

    def embed(self, texts: list[str]) -> list[list[float]]:
        body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
        try:
            response = self._post(body)
        except ConnectionError:  # it hangs up on a connection that was idle
            self._connection.close()
            response = self._post(body)
        if "data" not in (reply := json.load(response)):
            raise BenchError(f"HTTP {response.status}: {reply}")
        return [array("f", base64.b64decode(each["embedding"])).tolist() for each in reply["data"]]

    def stop(self, kill: bool = False) -> None:
        self._connection.close()
        super().stop(kill)

    def _post(self, body: bytes) -> http.client.HTTPResponse:
        self._connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        return self._connection.getresponse()

    def _warm_up(self) -> None:
        self.embed(["Hello."])


@contextlib.contextmanager
def running[S: LlamaServer](server: S) -> Iterator[S]:
    try:
        server.start()
        yield server
    finally:
        if hasattr(server, "process"):
            server.stop(kill=True)


def fitted_settings(program: Path, rig: Rig) -> list[Setting]:
    """Each setting with the largest context that the memory allows, or the least that the workloads need."""
    *usual, frugal = SETTINGS
    fitted = [_fit(program, rig, setting) for setting in usual]
    if not fitted[0][1]:
        fitted.append(_fit(program, rig, frugal))
    return [setting for setting, fits in fitted if fits] or [setting for setting, _ in fitted]


def with_speculation(settings: list[Setting]) -> list[Setting]:
    """The setting with the fewest slots, at the least context to leave room for the drafts' logits."""
    base = min(settings, key=lambda setting: setting.slots)
    return [replace(base, context=LEAST_CONTEXT, flags=f"{base.flags} {flags}") for flags in _SPECULATION]


def with_sleep(settings: list[Setting]) -> list[Setting]:
    """Each sleeps after a second, and wakes without a trial run or a search for a size that fits."""
    flags = "--sleep-idle-seconds 1 --no-warmup -fit off"
    return [replace(each, context=LEAST_CONTEXT, flags=f"{each.flags} {flags}") for each in settings]


def _fit(program: Path, rig: Rig, setting: Setting) -> tuple[Setting, bool]:
    least = replace(setting, context=LEAST_CONTEXT)
    least_peak, usual_peak = _probe_peak(program, rig, least), _probe_peak(program, rig, setting)
    bytes_per_token = max(1.0, (usual_peak - least_peak) / (setting.context - LEAST_CONTEXT))
    room = rig.memory_bytes - least_peak - setting.cache_mib * MIB - _GROWTH_BYTES
    context = LEAST_CONTEXT + max(0, int(room / bytes_per_token)) // _CONTEXT_STEP * _CONTEXT_STEP
    # One slot gains nothing from more, while many can keep another conversation.
    most = setting.context * (1 if setting.slots == 1 else 2)
    return replace(setting, context=min(context, most)), least_peak <= rig.memory_bytes


def _probe_peak(program: Path, rig: Rig, setting: Setting) -> int:
    """Buffers become resident when first used, so this fills a batch and uses every slot."""
    server = LlamaServer(program, rig, replace(setting, cache_mib=0))
    server.start()
    try:
        server.ask("Read this.", rig.prose("probe").passage(260 if setting.slots == 1 else 70), 1)
        with ThreadPoolExecutor(setting.slots) as pool:
            list(pool.map(lambda slot: server.ask(str(slot), "Hi", 3), range(setting.slots)))
        return server.peak_bytes()
    finally:
        server.stop(kill=True)


class Ollama(HttpContender):
    """Started with a private home and port, and one slot, which needs the least memory."""

    name = "Ollama"
    settings = f"num_ctx {LEAST_CONTEXT}, num_batch 256, one slot, flash attention"
    conversations_kept = 1

    def __init__(self, program: Path, rig: Rig) -> None:
        super().__init__()
        self._program = program
        self._rig = rig
        self._home = rig.work / "ollama"
        self._env = {
            "HOME": str(self._home),
            "OLLAMA_MODELS": str(self._home / "models"),
            "OLLAMA_HOST": f"127.0.0.1:{self.port}",
            "OLLAMA_NUM_PARALLEL": "1",
            "OLLAMA_FLASH_ATTENTION": "1",
            "OLLAMA_NO_CLOUD": "1",
        }

    def start(self) -> None:
        is_new = not self._home.exists()
        self._home.mkdir(exist_ok=True)
        self.process = Process([self._program, "serve"], self._home / "log", self._env)
        self.process.wait_until(lambda: self.answers("/api/version"))
        if is_new:
            self._import_model()
        self._warm_up()

    def stop(self, kill: bool = False) -> None:
        super().stop(kill=False)  # killed, it would leave its model's process behind

    def _import_model(self) -> None:
        parameters = {
            "num_ctx": LEAST_CONTEXT,
            "num_batch": 256,
            "num_thread": self._rig.threads,
            "repeat_penalty": 1,
        }
        with tempfile.NamedTemporaryFile("w", dir=self._home) as recipe:
            print(f'FROM "{self._rig.model}"', file=recipe)
            print(
                *(f"PARAMETER {key} {value}" for key, value in parameters.items()),
                sep="\n",
                file=recipe,
                flush=True,
            )
            command = [str(self._program), "create", MODEL_NAME, "-f", recipe.name]
            subprocess.run(command, env=os.environ | self._env, check=True, capture_output=True)
