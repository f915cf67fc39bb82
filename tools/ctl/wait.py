"""llmuxctl wait: for scripts that must not go on before the daemon serves."""

import argparse
import time

from llmuxd.protocol.errors import Code, LlmuxdError
from llmuxd.tools.ctl.connection import add_timeout, operator
from llmuxd.tools.ctl.exit_codes import Exit, exit_code
from llmuxd.tools.ctl.output import print_json

RETRY_S = 0.05


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_timeout(parser, 60.0)
    parser.epilog = "A sleeping daemon counts as serving, and is left asleep: `llmuxctl wake` loads a model."


def run(args: argparse.Namespace) -> int:
    deadline = time.monotonic() + args.timeout
    reason = "it was not tried"
    while (left_s := deadline - time.monotonic()) > 0:
        try:
            with operator(args.socket, connect_s=0, answer_s=left_s) as client:
                health = client.status()["health"]
        except LlmuxdError as error:
            # Waiting cures neither a bad path nor a lack of permission, which come with an errno.
            if exit_code(error) is Exit.BAD_INPUT or "errno" in error.details:
                raise
            socket = error.details.get("socket")
            reason = f"nothing is listening on {socket}" if socket else error.message
        else:
            if health["state"] != "stalled":
                if args.json:
                    print_json({"health": health})
                return Exit.OK
            reason = "its engine has stalled"
        time.sleep(RETRY_S)
    raise LlmuxdError(Code.TIMEOUT, f"llmuxd is not serving after {args.timeout:g} s: {reason}")
