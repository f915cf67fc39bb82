import pytest

from llmuxd.protocol.errors import LlmuxdError
from support.schemas import accepts, new_cache


@pytest.mark.parametrize(
    ("body", "written", "forced"),
    [
        ('"on" | "online"', b"", b"on"),
        ('"on" | "online"', b"on", b""),
        ('"on" | "online"', b"onl", b"ine"),
        ('[1-9] | "10"', b"1", b""),
        ('"a" ("温" | "渡")', b"", b"a"),
        ('"温度" [ab]', "温".encode()[:1], "温度".encode()[1:]),
        ('"温"{1000000}', b"", "温".encode() * 85),
        ('"a" ("b" never | "c")\nnever ::= []', b"", b"ac"),
    ],
)
def test_forced_text(body, written, forced):
    state = new_cache().for_gbnf(f"root ::= {body}").start.advance(written)
    assert state.forced() == state.forced() == forced


def test_json_must_end_at_its_closing_brace():
    schema = {"properties": {"n": {"type": "integer", "minimum": 1, "maximum": 10}}, "required": ["n"]}
    start = new_cache().for_schema(schema).start
    assert start.forced() == b'{"n":'
    assert start.advance(b'{"n":1').forced() == b""
    assert start.advance(b'{"n":2').forced() == b"}"
    assert start.advance(b'{"n":10}').must_end
    assert start.advance(b'{"n":10} ') is None


def test_a_refused_text_leaves_the_state_usable():
    start = new_cache().for_gbnf('root ::= "abc"').start
    assert start.advance(b"abx") is None
    assert start.advance(b"") is start
    assert start.advance(b"abc").can_end


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('root ::= "a" root "b" | "a" root "c" | "a"', "too ambiguous"),
        ('root ::= ("a"?){0,1000000}', "too ambiguous"),
        ('root ::= (("a"{1,900}){1,900}){1,900}', "too ambiguous"),
        ('root ::= "a" root "b" | "c"', "nests too deeply"),
        ('root ::= "a"' + "+" * 3000, "nests too deeply|too ambiguous"),
    ],
    ids=lambda text: text[:40],
)
def test_runaway_grammars_end_in_an_error(text, cause):
    with pytest.raises(LlmuxdError, match=cause) as refusal:
        accepts(new_cache().for_gbnf(text), "a" * 2000)
    assert refusal.value.code == "too_large"


def test_a_long_chain_of_rules_does_not_recurse():
    chain = "".join(f"r{number} ::= r{number + 1}\n" for number in range(1500))
    assert accepts(new_cache().for_gbnf(f'root ::= r0\n{chain}r1500 ::= "a"'), "a")
