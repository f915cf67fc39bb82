import itertools
import random
import re

import pytest

from llmuxd.protocol.errors import LlmuxdError
from support.schemas import accepts, new_cache, random_text

SHOPPING = """# A list, one item a line.
root ::= item+   # at least one
item ::= "- " (
    count " " |   # optional
) name "\\n"
count ::= [1-9] [0-9]{0,2}
name ::=
    "milk" |
    "茶"
"""


@pytest.mark.parametrize(
    "saved",
    [
        SHOPPING,
        SHOPPING.replace("\n", "\r\n"),
        SHOPPING.replace("\n", "\r"),
        "\ufeff" + SHOPPING,
        SHOPPING.strip(),
    ],
)
def test_a_file_works_however_it_was_saved(saved):
    grammar = new_cache().for_gbnf(saved)
    assert accepts(grammar, "- 12 milk\n- 茶\n")
    assert not accepts(grammar, "- 1234 milk\n")


@pytest.mark.parametrize(
    ("body", "allowed", "refused"),
    [
        ('"{"', ["{"], ["", "{}"]),
        ('""', [""], ["a"]),
        (r'"\x41\u00e9\U0001F321\t\"\\\[\]#"', ['Aé🌡\t"\\[]#'], []),
        (r"[ぁ-ゟ\]a-]", ["の", "]", "a", "-"], ["ア", "b"]),
        (r"[^\n#]+", ["a 温🌡"], ["a\n", "#"]),
        (". .", ["\n🌡"], ["é"]),
        ('"ab"{2}', ["abab"], ["abb", "ababab"]),
        ('"a"{ 2 , }', ["aa", "a" * 3000], ["a"]),
        ('"a"{0,2500}', ["", "a" * 2500], ["a" * 2501]),
        ('"a"{0} "b"', ["b"], ["ab"]),
        ('("a"?)* ("b"*)+', ["", "aab"], ["ba"]),
        ('[1-9] | "10"', ["1", "10"], ["11"]),
        ('"(" root ")" root | ""', ["(()())" * 500], ["(()"]),
        ('"a" | "b" endless\nendless ::= "c" endless', ["a"], ["b", "bc"]),
    ],
)
def test_syntax(body, allowed, refused):
    grammar = new_cache().for_gbnf(f"root ::= {body}")
    assert [text for text in allowed + refused if accepts(grammar, text)] == allowed


def random_expression(rng, depth):
    """The same expression in GBNF and for `re`."""
    if depth == 0:
        return rng.choice(
            [('"a"', "a"), ('"ab"', "ab"), ('"é"', "é"), ("[^a]", "[^a]"), ('""', ""), ("[]", "(?!)")]
        )
    joiner = rng.choice(["", "|"])
    count = rng.choice([1, 2, 3, 9 if joiner and depth == 1 else 2])
    grammars, patterns = zip(*(random_expression(rng, depth - 1) for _ in range(count)), strict=True)
    suffix = rng.choice(["", "", "", "?", "*", "+", "{2}", "{1,2}", "{2,}"])
    return f"({joiner.join(grammars)}){suffix}", f"(?:{joiner.join(patterns)}){suffix}"


def test_generated_grammars_agree_with_re():
    texts = ["".join(letters) for count in range(5) for letters in itertools.product("abé", repeat=count)]
    for seed in range(300):
        rng = random.Random(seed)
        body, pattern = random_expression(rng, 2)
        grammar = new_cache().for_gbnf(f'root ::= {body} | "b"')
        for text in texts:
            assert accepts(grammar, text) == bool(re.fullmatch(f"{pattern}|b", text)), (body, text)
        random_text(grammar, rng, 50)


def test_character_ranges_are_exact_at_every_utf8_boundary():
    edges = [0, 0x7F, 0x80, 0x7FF, 0x800, 0xFFF, 0x1041, 0xD7FF, 0xE000, 0xFFFF, 0x10000, 0x4A123, 0x10FFFF]
    points = {edge + step for edge in edges for step in (-64, -1, 0, 1, 64)}
    points = {point for point in points if 0 <= point < 0xD800 or 0xE000 <= point <= 0x10FFFF}
    for low, high in itertools.combinations(edges, 2):
        grammar = new_cache().for_gbnf(rf"root ::= [\U{low:08x}-\U{high:08x}]")
        assert {p for p in points if accepts(grammar, chr(p))} == {p for p in points if low <= p <= high}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "does not define the rule 'root'"),
        ("root ::= thing", "does not define the rule 'thing'"),
        ('root ::= root "a" | "b"', "'root' is left-recursive"),
        ('root ::= list\nlist ::= "x"? ("" | "y") list* "a"', "'list' is left-recursive"),
        ('root ::= "a" root', "no reply of finite length"),
        ('root ::= "a"\nroot ::= "b"', "line 2 .* defined twice"),
        ('root = "a"', "expected a rule"),
        ('root ::= "a', "not closed"),
        ("root ::= [a", "not closed"),
        ('root ::= ("a"', "expected '\\)'"),
        ('root ::= "a")', "expected a rule"),
        ("root ::= *", "unexpected '\\*'"),
        (r'root ::= "\q"', "escape"),
        (r'root ::= "\ud800"', "not a Unicode character"),
        ('root ::= "\ud800"', "not valid Unicode"),
        ("root ::= [z-a]", "backwards"),
        ('root ::= "a"{3,2}', "below its minimum"),
        ('root ::= "a"{' + "9" * 5000 + "}", "too large"),
        ('root ::= "a"{99999999999}', "too large"),
        ("root ::= <think>", "tokens in angle brackets"),
        ("root ::= " + "(" * 5000, "too deeply"),
        ("root ::= " + "x" * 5000, "'x{40}...'$"),
    ],
    ids=lambda text: ascii(text[:30]),
)
def test_a_bad_grammar_is_refused_with_its_cause(text, cause):
    with pytest.raises(LlmuxdError, match=cause):
        new_cache().for_gbnf(text)
