"""Fuzzes the schema and GBNF compilers: PYTHONPATH=tests python tests/fuzz/fuzz_schema.py -max_total_time=60

Any input must be refused with an LlmuxdError, or give a grammar with no dead end whose texts are valid.
"""

import contextlib
import json
import random
import re
import sys

import atheris
from jsonschema import Draft202012Validator
from referencing.exceptions import Unresolvable

with atheris.instrument_imports(include=["llmuxd"]):
    from llmuxd.daemon.decoding.structured.keywords import TYPES
    from llmuxd.protocol.errors import LlmuxdError
    from support.schemas import CONSTANTS, new_cache, random_text

NUMBERS = [
    0,
    1,
    2,
    3,
    10,
    -1,
    0.5,
    -2.75,
    1e-9,
    1e15,
    2**53 + 1,
    2**64 - 1,
    -(2**63),
    1e308,
    -1.7976931348623157e308,
]
SHARED_SYNTAX = [
    *"ab()|*+?.[]^-é{}",
    "[a-c]",
    "[^a]",
    "{2}",
    "{0,3}",
    "{2,}",
    "\\n",
    "\\x22",
    "\\u6e29",
    "\\",
]
PATTERN_SYNTAX = [*SHARED_SYNTAX, *'^$"', "(?:", "\\d", "\\D", "\\w", "\\W", "\\s", "\\S"]
GBNF_SYNTAX = [
    *SHARED_SYNTAX,
    '"a"',
    '""',
    '"',
    " root ",
    " a ",
    "\na ::= ",
    "\nb ::= ",
    "#",
    "\n",
    "{99999}",
]
# The validator trips over malformed parts of a schema that apply to no text of ours, and that we never read.
VALIDATOR_FAILURES = (re.error, RecursionError, Unresolvable, TypeError, AttributeError, ZeroDivisionError)
CACHE = new_cache()


class Source:
    """Turns the fuzzer's bytes into choices."""

    def __init__(self, data):
        self.bytes = iter(data)

    def pick(self, options):
        return options[next(self.bytes, 0) % len(options)]

    def several(self, make, most=3):
        return [make() for _ in range(self.pick(range(most + 1)))]

    def text(self, syntax, most):
        return "".join(self.several(lambda: self.pick(syntax), most))

    def name(self):
        return self.pick(["a", "b", "ab", "é"])

    def schema(self, depth):
        def child():
            return self.schema(depth - 1) if depth and self.pick(range(8)) else self.pick([True, False])

        makers = {
            "type": lambda: self.pick([*TYPES, list(TYPES[:3]), list(TYPES[2:])]),
            "const": lambda: self.pick(CONSTANTS + NUMBERS),
            "enum": lambda: self.several(lambda: self.pick(CONSTANTS + NUMBERS)),
            "pattern": lambda: self.text(PATTERN_SYNTAX, 8),
            "required": lambda: self.several(self.name),
            "uniqueItems": lambda: True,
            "discriminator": lambda: {"propertyName": self.name()},
            "$ref": lambda: self.pick(["#", "#/$defs/a", "#/properties/a", "#/anyOf/0", "#/const"]),
        }
        for keywords, make in [
            ("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf", lambda: self.pick(NUMBERS)),
            ("minLength maxLength minItems maxItems minProperties maxProperties", lambda: self.pick(NUMBERS)),
            ("items additionalProperties propertyNames", child),
            ("anyOf oneOf allOf prefixItems", lambda: self.several(child)),
            (
                "properties patternProperties $defs",
                lambda: dict(self.several(lambda: (self.name(), child()))),
            ),
        ]:
            makers |= dict.fromkeys(keywords.split(), make)
        keywords = self.several(lambda: self.pick(list(makers)), 4)
        # Now and then a keyword gets a value that was meant for another.
        return {
            word: makers[self.pick(list(makers)) if self.pick(range(40)) == 39 else word]()
            for word in keywords
        }


def one_input(data):
    source, rng = Source(data), random.Random(data)
    with contextlib.suppress(LlmuxdError):
        if source.pick(range(4)) == 0:
            random_text(CACHE.for_gbnf("root ::= " + source.text(GBNF_SYNTAX, 24)), rng, 60)
            return
        schema = source.schema(3)
        grammar = CACHE.for_schema(schema)
        for text in filter(None, (random_text(grammar, rng, 60) for _ in range(4))):
            with contextlib.suppress(*VALIDATOR_FAILURES):
                assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
