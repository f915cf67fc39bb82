"""Fuzzes the validation of every method's parameters.

PYTHONPATH=tests python tests/fuzz/fuzz_requests.py -max_total_time=60
"""

import sys

import atheris

with atheris.instrument_imports(include=["llmuxd.daemon.server"]):
    from support.input_invariants import SIGNATURES, check_request

METHODS = list(SIGNATURES)
NESTED_KEYS = ["role", "text", "tool_calls", "name", "arguments", b"text"]
NOTABLE = [
    *(None, True, False, 0, 1, -1, 16, 2**31, 2**53, -(2**63), 2**64 - 1, 0.5, float("nan"), float("inf")),
    *("", "user", "assistant", "normal", "auto", "error", "é" * 100, "x" * 5000, b"user", [], {}),
]


def text(source):
    # The decoder has refused what is not UTF-8.
    return source.ConsumeBytes(source.ConsumeIntInRange(0, 12)).decode(errors="ignore")


def mapping(source, keys, depth):
    def key():
        return source.PickValueInList(keys) if keys and source.ConsumeIntInRange(0, 15) < 15 else text(source)

    return {key(): value(source, depth) for _ in range(source.ConsumeIntInRange(0, 5))}


def value(source, depth):
    """Anything that the decoder can give."""
    match source.ConsumeIntInRange(0, 5 if depth < 6 else 3):
        case 0:
            return source.PickValueInList(NOTABLE)
        case 1:
            return source.ConsumeIntInRange(-(2**63), 2**64 - 1)
        case 2:
            return source.ConsumeFloat()
        case 3:
            return text(source)
        case 4:
            return [value(source, depth + 1) for _ in range(source.ConsumeIntInRange(0, 3))]
    return mapping(source, NESTED_KEYS, depth + 1)


def one_input(data):
    source = atheris.FuzzedDataProvider(data)
    method = source.PickValueInList(METHODS)
    check_request(method, mapping(source, list(SIGNATURES[method].checks), 0))


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
