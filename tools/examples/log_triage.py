"""Labels log lines in the background, and says "unsure" when no label is likely enough.

tail -f /var/log/messages | python tools/examples/log_triage.py
"""

import sys

from llmuxd import Client, LlmuxdError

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
MAX_LINE_BYTES = 500


def main() -> None:
    # The model is not shown the options, so the prompt names them.
    system = f"Classify each log line. Answer with one word: {', '.join(LABELS)}."
    with Client() as client, client.open(system, priority="background") as session:
        for example, answer in EXAMPLES.items():
            session.append("user", example)
            session.append("assistant", answer)
        for raw in filter(None, map(bytes.strip, sys.stdin.buffer)):
            line = raw[:MAX_LINE_BYTES].decode(errors="replace")
            # `choose` leaves the history alone, so one session serves every line.
            choice = session.choose(line, LABELS)
            probability = max(choice.probabilities, default=0.0)
            label = choice.choice if probability >= MIN_PROBABILITY else "unsure"
            # repr keeps a log's escape sequences away from the terminal.
            print(f"{label}\t{probability:.2f}\t{line!r}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LlmuxdError as error:
        sys.exit(str(error))
