import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmuxd.tools.ctl.passages import passages

MANUAL = """Camera
======

## Wi-Fi
Hold the button.

```sh
# not a heading
```

### Reset
Press twice.

## Empty
## Lens
Wipe it.
"""


def words(text):
    return len(text.split())


def test_a_passage_carries_its_headings_and_stays_in_its_section():
    assert list(passages(MANUAL, 60, words)) == [
        "Camera > Wi-Fi\nHold the button.\n\n```sh\n# not a heading\n```",
        "Camera > Wi-Fi > Reset\nPress twice.",
        "Camera > Empty",
        "Camera > Lens\nWipe it.",
    ]


@pytest.mark.parametrize(
    ("sentence", "count_tokens"), [("The lamp is\non again. ", words), ("按住电源键，等待指示灯闪烁。", len)]
)
def test_a_long_paragraph_is_cut_between_sentences(sentence, count_tokens):
    found = list(passages(sentence * 200, 64, count_tokens))
    assert all(each.endswith(sentence.strip()) and each.startswith(sentence) for each in found[:-1])
    assert all(32 < count_tokens(each) <= 64 for each in found[:-1])


def test_a_run_that_is_one_token_is_still_bounded():
    assert {len(each) for each in passages("x" * 12_800, 16, words)} == {128}


@settings(deadline=None)
@given(
    st.lists(st.sampled_from(["# ", "## ", "\n", "\n\n", "```", "---", ". ", "。", " " * 200, "w", "w" * 30]))
)
def test_every_passage_fits_and_no_word_is_lost(parts):
    letters = iter(map(chr, range(0x4E00, 0x9FFF)))
    document = "".join(next(letters) if char == "w" else char for char in "".join(parts))
    found = list(passages(document, 16, len))
    assert all(each.strip() and len(each) <= 16 for each in found)
    assert set(filter(str.isalpha, document)) <= set("".join(found))
