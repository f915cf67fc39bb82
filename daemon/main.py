"""The llmuxd command."""

import os
import signal
import sys


def main() -> None:
    # Until the service is up there is nothing to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    # asyncio and hashlib load OpenSSL if they can. It is never used here, and takes 200 tokens' worth of KV.
    for name in ("ssl", "_hashlib"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    # Engine threads spin for each other hundreds of times a token. With OpenMP's long default, one busy
    # neighbour on their cores slows replies a hundredfold.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # The engine thread waits this long for the GIL while a worker is busy.
    sys.setswitchinterval(0.001)
    from llmuxd.daemon.startup import run

    # A hung engine or disk must not hold up the exit, as joining their threads would.
    os._exit(run(sys.argv[1:]))
