"""Random texts that a grammar allows."""

import json
import random
import re
from typing import Any

from llmuxd.daemon.decoding.structured.matcher import Grammar

# Bytes that tend to finish a value, so that a walk ends.
_CLOSERS = b'"]}'
_JSON_STRING = re.compile(rb'"((?:[^"\\]|\\.)*")')
_WORDS_TRIED = 40


def random_text(
    grammar: Grammar, rng: random.Random, max_bytes: int = 4000, schema: Any = None
) -> str | None:
    """None if the walk does not end in time. It often tries the `schema`'s words, which chance would miss."""
    words = sorted(set(_JSON_STRING.findall(json.dumps(schema, ensure_ascii=False).encode())))
    state, text = grammar.start, bytearray()
    while not (state.must_end or (state.can_end and rng.random() < 0.3)):
        allowed = [byte for byte in range(256) if state.next_bytes >> byte & 1]
        likely = [byte for byte in allowed if byte in _CLOSERS] if rng.random() < 0.25 else []
        likely = likely or ([byte for byte in allowed if byte < 128] if rng.random() < 0.5 else [])
        steps = [bytes([rng.choice(likely or allowed)])]
        if text.endswith((b'{"', b'["', b',"', b':"')) and rng.random() < 0.8:
            steps[:0] = rng.sample(words, min(len(words), _WORDS_TRIED))
        step, state = next((step, after) for step in steps if (after := state.advance(step)))
        text += step
        assert state.can_end or state.next_bytes, f"a dead end after {text!r}"
        if len(text) > max_bytes:
            return None
    return text.decode()
