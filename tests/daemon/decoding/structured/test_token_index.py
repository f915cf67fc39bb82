import random
import tracemalloc

from llmuxd.daemon.decoding.structured.token_index import TokenIndex
from llmuxd.protocol.limits import MIB
from support.schemas import new_cache, random_schema, random_text


def vocabulary(size):
    rng, alphabet = (
        random.Random(0),
        [*(bytes([byte]) for byte in b' "{}[],:\\01.aabnor'), "温".encode(), b"\xb8"],
    )
    pieces = [bytes([byte]) for byte in range(256)] + [b""] * 2100 + [b"same"] * 2100
    pieces += (b"".join(rng.choices(alphabet, k=rng.randint(2, 9))) for _ in range(size - len(pieces)))
    rng.shuffle(pieces)
    return pieces


def test_it_finds_exactly_the_tokens_that_a_state_accepts():
    pieces, cache = vocabulary(9000), new_cache()
    index = TokenIndex(pieces.__getitem__, len(pieces))
    for seed in range(40):
        rng = random.Random(seed)
        grammar = cache.for_schema(random_schema(rng, bounded=True)[0])
        text = random_text(grammar, rng).encode()
        for length in (rng.randint(0, len(text)), rng.randint(0, len(text)), len(text)):
            state = grammar.start.advance(text[:length])
            expected = [token for token, piece in enumerate(pieces) if piece and state.advance(piece)]
            assert sorted(index.allowed(state, None)) == expected


def test_effort_is_enough_for_a_narrow_state_and_not_for_a_permissive_one():
    pieces, cache = vocabulary(30_000), new_cache()
    index = TokenIndex(pieces.__getitem__, len(pieces))
    narrow = cache.for_gbnf('root ::= "no" | "or"').start
    assert {pieces[token] for token in index.allowed(narrow, 50)} == {b"n", b"no", b"o", b"or"}
    permissive = cache.for_schema({"type": "string", "maxLength": 500}).start.advance(b'"')
    assert index.allowed(permissive, 1500) is None
    work = permissive.grammar.work
    assert index.allowed(permissive, 1500) is None
    assert permissive.grammar.work == work
    assert len(index.allowed(permissive, None)) > 5000


def test_it_is_small_and_built_without_a_peak():
    pieces = vocabulary(100_000)
    index = TokenIndex(lambda token: bytes(memoryview(pieces[token])), len(pieces))
    tracemalloc.start()
    index.prepare()
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 1.5 * MIB
    assert peak < 2.5 * MIB
