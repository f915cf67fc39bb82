"""llmuxd as a contender: a daemon of the benchmark's own, driven through the Python client."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from llmuxd.daemon.storage.model_file import read_header
from llmuxd.protocol.client import Client, Session
from llmuxd.protocol.shapes import Priority
from llmuxd.tools.bench.contender import Contender, Conversation, Turn, read_stream
from llmuxd.tools.bench.process import Process, is_listening
from llmuxd.tools.bench.results import since_ms


class OwnDaemon(Contender):
    """`options` are configuration keys, and `program` is what Python is told to run."""

    name = "llmuxd"
    conversations_kept = sys.maxsize
    survives_restart = True

    def __init__(
        self,
        work: Path,
        options: Mapping[str, object],
        settings: str = "",
        env: Mapping[str, str] | None = None,
        program: Sequence[str] = ("-m", "llmuxd.daemon"),
    ) -> None:
        super().__init__()
        self.settings = settings
        self._directory = Path(tempfile.mkdtemp(dir=work))
        # Not under `work`, whose path may be too long for a socket.
        self.socket = Path(tempfile.mkdtemp(prefix="llmuxd-bench-")) / "llmuxd.sock"
        options = {"socket": self.socket, "state_dir": self._directory / "state", **options}
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        self._command = [sys.executable, *program, *flags]
        self._env = env
        self._model = options.get("model")

    def start(self) -> None:
        started = time.monotonic()
        self.process = Process(self._command, self._directory / "log", self._env)
        self.process.wait_until(lambda: is_listening(self.socket))
        try:
            self.client = Client(self.socket)
            self.hello = self.client.hello()
            self.start_up_ms = since_ms(started)
            self._warm_up()
        except BaseException:
            self.process.stop(kill=True)
            raise

    def _warm_up(self) -> None:
        if read_header(Path(str(self._model))).kind == "embedding":
            self.client.embed(["Hello."])
        else:
            super()._warm_up()

    def stop(self, kill: bool = False) -> None:
        super().stop(kill)
        self.client.close()

    def sleep(self) -> None:
        self.client.call("sleep")

    def converse(
        self, system: str, priority: Priority = "normal", name: str | None = None, model: str | None = None
    ) -> OwnConversation:
        opened = self.client.call("session.open", system=system, priority=priority, name=name, model=model)
        return OwnConversation(Session(self.client, opened, name), self.turns)

    def count_tokens(self, text: str) -> int:
        return len(self.client.tokenize(text))

    def __enter__(self) -> OwnDaemon:
        try:
            self.start()
        except BaseException:
            self._remove_files()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop(kill=True)
        self._remove_files()

    def _remove_files(self) -> None:
        shutil.rmtree(self._directory)
        shutil.rmtree(self.socket.parent)


class OwnConversation(Conversation):
    def __init__(self, session: Session, turns: list[Turn]) -> None:
        self.session = session
        self._turns = turns
        self._known_tokens = 0
        self.reread_tokens = 0  # of the history, by the latest turn
        self.dropped_turns = 0  # by the latest turn

    def say(self, text: str, max_tokens: int, schema: dict[str, Any] | None = None) -> Turn:
        started = time.monotonic()
        stream = self.session.stream(text, max_tokens=max_tokens, temperature=0, json_schema=schema)
        timed = read_stream(started, stream)
        usage = stream.reply.usage
        # The token that ends a reply costs a step, and the peers count it. Under a schema we need none.
        generated = usage["completion_tokens"] + (stream.reply.finish == "stop" and not schema)
        turn = Turn(*timed, usage["prompt_tokens"], usage["cached_tokens"], generated)
        self.reread_tokens = max(0, self._known_tokens - turn.cached_tokens)
        self._known_tokens = computed_tokens(turn)
        self.dropped_turns = stream.reply.dropped_turns
        self._turns.append(turn)
        return turn

    def begin(self, text: str) -> Callable[[], object]:
        return self.session.stream(text, temperature=0, max_tokens=64).abort

    def assume(self, text: str, reply: str = "Noted.") -> None:
        self.session.append("user", text)
        self.session.append("assistant", reply)

    def close(self) -> None:
        self.session.close()


def computed_tokens(turn: Turn) -> int:
    """A reply's last token is sampled, but computed only when something follows it."""
    return turn.prompt_tokens + turn.generated_tokens - 1
