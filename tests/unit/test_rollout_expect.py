"""The runner refuses exactly the conditions that a minion would."""

import hypothesis
import pytest
from hypothesis import strategies as st
from salt.exceptions import SaltInvocationError

from _modules import _saltutil_core_expect as minion_side
from _runners._rollout_expect import conditions

WORDS = [
    *("and", "or", "not", "(", ")", "modules.fresh", "fresh", "web*", "N@group", "G@", "(G@a:b)"),
    *("G@a:", "G@:b", "a,b", "web.example.com", "runners.x", "modules.a*", "X@a", "T@a", "R@%a"),
    *("G@a:b", "G@a", "G|@a|b", "G|@a:b", "I@db:host:*", "I@mail:a@b", "G@@a@b", "Gx@axb"),
    *(
        "P@a:b.*",
        "P@a:(",
        "P@(:b",
        "J@a:b:*",
        "J@a:*",
        "L@a,b",
        "L|@a",
        "S@10.0.0.0/8",
        "E@^a",
        "E@(",
    ),
]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=5).map(" ".join)


def accepts(parse, value):
    try:
        parse(value)
    except SaltInvocationError:
        return False
    return True


@pytest.mark.parametrize("value", [*WORDS, " modules.fresh ", "not not G@a:b", 1, True, {}, [1]])
def test_each_word(value):
    for each in (value, f"G@a:b and {value}"):
        assert accepts(conditions, each) == accepts(minion_side.parse, each)


@hypothesis.settings(max_examples=500)
@hypothesis.given(TEXTS | st.lists(TEXTS, max_size=2))
def test_words_together(value):
    assert accepts(conditions, value) == accepts(minion_side.parse, value)
