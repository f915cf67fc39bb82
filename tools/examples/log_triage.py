"""Finds the faults in a log that is far too long for the model's window, as background work.

A log says a few things many times. Lines that differ only in their numbers are one kind. Its first line is
judged, and up to 8 more in which a number of 1 to 3 digits, such as a status, is rarest or highest. A fault
that shows only in a longer number, or in a short one that is neither, is missed.

    python tools/examples/log_triage.py < /var/log/messages
"""

import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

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
MAX_VARIANTS = 8
# A syslog or ISO date, or the kernel's seconds.
TIMESTAMP = re.compile(r"^([A-Z][a-z]{2} +\d+ [\d:]+|\d{4}-\d\d-\d\d[T ][\d:.,+Z-]+|\[ *[\d.]+\]) *")
WORD_WITH_DIGIT = re.compile(r"\w*\d\w*")
# A status, an exit code or a reading with its unit. Longer numbers are mostly ids.
SHORT_NUMBER = re.compile(r"(\d{1,3})\D*")


@dataclass
class Sample:
    """The first of `count` lines that are alike."""

    first_line: int
    message: str
    count: int = 0


@dataclass
class Kind:
    first: Sample
    # For each place in the line that has a short number, the lines with each value.
    places: dict[int, dict[int, Sample]] = field(default_factory=dict)

    def add(self, line: int, message: str) -> None:
        self.first.count += 1
        for place, word in enumerate(WORD_WITH_DIGIT.findall(message)):
            if short := SHORT_NUMBER.fullmatch(word):
                values = self.places.setdefault(place, {})
                values.setdefault(int(short[1]), Sample(line, message)).count += 1

    def samples(self) -> list[Sample]:
        variants: dict[int, Sample] = {}
        # A status takes few values and a counter many, so the places with the fewest go first.
        for values in sorted(self.places.values(), key=len):
            highest_first = [values[value] for value in sorted(values, reverse=True)]
            rarest = sorted(highest_first, key=lambda sample: sample.count)[:2]
            for sample in *rarest, highest_first[0]:
                variants.setdefault(sample.first_line, sample)
        variants.pop(self.first.first_line, None)
        return [self.first, *list(variants.values())[:MAX_VARIANTS]]


def kinds_of_line(log: Iterable[bytes]) -> list[Kind]:
    kinds: dict[str, Kind] = {}
    for number, line in enumerate(log, start=1):
        if message := TIMESTAMP.sub("", line[:MAX_LINE_BYTES].decode("utf-8-sig", "replace").strip()):
            kinds.setdefault(WORD_WITH_DIGIT.sub("0", message), Kind(Sample(number, message))).add(
                number, message
            )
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
    num_lines = sum(kind.first.count for kind in kinds)
    print(f"{num_lines} lines of {len(kinds)} kinds. Those that are not routine:")
    samples = [sample for kind in kinds for sample in kind.samples()]
    with Client() as client, open_judge(client) as session:
        # Faults are rare, so the rarest go first. `choose` leaves the history alone: one session serves all.
        for sample in sorted(samples, key=lambda sample: sample.count):
            choice = session.choose(sample.message, LABELS)
            label = choice.choice if max(choice.probabilities, default=0) >= MIN_PROBABILITY else "unsure"
            if label != "info":
                # repr keeps a log's escape sequences away from the terminal.
                print(f"{label}\t{sample.count}x\tline {sample.first_line}\t{sample.message!r}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
