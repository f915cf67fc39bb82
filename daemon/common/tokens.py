"""Token lists, held as packed arrays: four bytes a token, compared at C speed."""

from array import array
from collections.abc import Iterable

type Tokens = array[int]


def make_tokens(ids: Iterable[int] = ()) -> Tokens:
    return array("i", ids)


def common_prefix(first: Tokens, second: Tokens) -> int:
    """How many leading tokens are the same."""
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low
