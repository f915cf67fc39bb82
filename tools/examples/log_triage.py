"""Finds the faults in a log that is far too long for the model's window, as background work.

A log says a few things many times. Lines that differ only in their numbers are judged once.

    python tools/examples/log_triage.py < /var/log/messages
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from llmuxd import Client, LlmuxdError, Session

LABELS = ["info", "warning", "error"]
# Without worked examples (these are model-written), a small model gives nearly every line the first label.
EXAMPLES = {
    "eth0: link up, 1000 Mbps": "info",
    "mmc0: I/O error, write failed": "error",
    "CPU temperature is high, 82 C": "warning",
    "Finished rotating log files.": "info",
    "sensord crashed, core dumped": "error",
    "clock drift is above 2 s, retrying": "warning",
}
MIN_PROBABILITY = 0.6
MAX_LINE_BYTES = 300
# A syslog or ISO date, or the kernel's seconds.
TIMESTAMP = re.compile(r"^([A-Z][a-z]{2} +\d+ [\d:]+|\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+|\[ *[\d.]+\]) *")
WORD_WITH_DIGIT = re.compile(r"\w*\d\w*")


@dataclass
class Kind:
    first_line: int
    message: str
    count: int = 0


def kinds_of_line(log: Iterable[bytes]) -> list[Kind]:
    kinds: dict[str, Kind] = {}
    for number, line in enumerate(log, start=1):
        if message := TIMESTAMP.sub("", line[:MAX_LINE_BYTES].decode("utf-8-sig", "replace").strip()):
            kinds.setdefault(WORD_WITH_DIGIT.sub("0", message), Kind(number, message)).count += 1
    return list(kinds.values())


def open_judge(client: Client) -> Session:
    # The model is not shown the options, so the prompt names them.
    system = f"Classify each log line. Answer with one word: {', '.join(LABELS)}."
    examples = []
    for line, label in EXAMPLES.items():
        examples += [{"role": "user", "text": line}, {"role": "assistant", "text": label}]
    return client.open(system, examples=examples, priority="background")


def main() -> None:
    kinds = kinds_of_line(sys.stdin.buffer)
    print(f"{sum(kind.count for kind in kinds)} lines of {len(kinds)} kinds. Those that are not routine:")
    with Client() as client, open_judge(client) as session:
        # Faults are rare, so the rarest go first. `choose` leaves the history alone: one session serves all.
        for kind in sorted(kinds, key=lambda kind: kind.count):
            choice = session.choose(kind.message, LABELS)
            label = choice.choice if max(choice.probabilities, default=0) >= MIN_PROBABILITY else "unsure"
            if label != "info":
                # repr keeps a log's escape sequences away from the terminal.
                print(f"{label}\t{kind.count}x\tline {kind.first_line}\t{kind.message!r}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
