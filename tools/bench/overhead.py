"""What the daemon adds to the engine's own time."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator

from llmuxd.tools.bench.own_daemon import OwnDaemon
from llmuxd.tools.bench.process import BenchError
from llmuxd.tools.bench.results import Row, median
from llmuxd.tools.bench.rig import SYSTEM, Rig
from llmuxd.tools.bench.side_by_side import STORY_REQUEST
from llmuxd.tools.bench.timed_daemon import INTERVAL


def against_bare_loop(rig: Rig) -> Iterator[Row]:
    prose = rig.prose("bare loop")
    command = [sys.executable, "-m", "llmuxd.tools.bench.bare_loop", str(rig.model), str(rig.threads)]
    rounds = []
    with (
        rig.daemon(speculate=False) as daemon,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as bare,
    ):

        def bare_rates(prompt: list[int], reply_tokens: int) -> list[float]:
            assert bare.stdin and bare.stdout
            print(json.dumps([prompt, reply_tokens]), file=bare.stdin, flush=True)
            if not (line := bare.stdout.readline()):
                raise BenchError("the bare loop failed")
            return list(json.loads(line))

        bare_rates(daemon.client.tokenize(prose.passage(140)), 2)
        daemon.ask(prose.passage(140), "Hello.", 2)
        # In turn, so that a machine whose speed drifts treats both alike.
        for _ in range(rig.size(rig.repeat + 2, 1)):
            text = prose.passage(rig.size(480, 130))
            daemon.ask(text, STORY_REQUEST, rig.size(64, 16))
            turn = daemon.turns[-1]
            prompt = daemon.client.tokenize(text * 2)[: turn.prompt_tokens - turn.cached_tokens]
            rounds.append(((turn.prompt_rate, turn.decode_rate), bare_rates(prompt, turn.generated_tokens)))
    for index, name in enumerate(("prompt", "decode")):
        shares = [ours[index] / theirs[index] * 100 for ours, theirs in rounds]
        note = f"bare loop: {median([theirs[index] for _, theirs in rounds]):.0f} tokens/s"
        title = f"one stream's {name} rate, of a bare llama_decode loop's"
        yield Row(title, median(shares), "%", shares, at_least=97, note=note)


def python_share(rig: Rig) -> Iterator[Row]:
    """All the time between the engine's calls counts, waiting for a thread or the GIL included."""
    record = rig.work / "engine-calls"
    program = f"from llmuxd.tools.bench.timed_daemon import run; run({str(record)!r})"
    shares = []
    with OwnDaemon(rig.work, rig.options | {"speculate": False}, program=("-c", program)) as daemon:
        for _ in range(rig.repeat):
            with daemon.client.open(SYSTEM) as session:
                stream = session.stream("Tell me a long story.", max_tokens=rig.size(96, 16), seed=1)
                times = [time.monotonic() for _ in stream]
            first, last = times[0], times[-1]
            calls = INTERVAL.iter_unpack(record.read_bytes())
            in_engine = sum(max(0.0, min(end, last) - max(start, first)) for start, end in calls)
            shares.append(100 - in_engine / (last - first) * 100)
    yield Row("Python's share of a decode step", median(shares), "%", shares, at_most=3)
