import re

import pytest

from ruby_parity.reading import program
from ruby_parity.reading.errors import FieldError


def lower(result, rank=0, seed=0):
    return program.lower({}, result, seed=seed, rank=rank, ranks=2)[2]


def test_keywords_follow_the_positional_arguments():
    assert lower(["Linear", 2, ":bias", False]) == [
        "call",
        ["word", "layer", "Linear"],
        [["constant", 2]],
        {"bias": ["constant", False]},
    ]


def test_each_rank_gets_its_own_choice():
    choices = ["by_rank", "'even'", "'odd'"]
    assert [lower(choices, rank) for rank in (0, 1)] == [["constant", "even"], ["constant", "odd"]]


def test_a_drawn_array_differs_by_rank_seed_and_place():
    first, second = lower(["list", "float32[2]", "float32[2]"])[2]
    others = [lower("float32[2]"), lower("float32[2]", rank=1), lower("float32[2]", seed=1)]
    assert len({node[3] for node in [first, second, *others]}) == 5


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (["sum", "x"], 'result[1]: "x" is not defined here'),
        (["Linaer", 2], "did you mean 'Linear'"),
        (["system", "'ls'"], 'result[0]: "system" is not defined here'),
        ({"a": ["float32[2]", "float32[2]"]}, "result.a: a list is a call"),
        ([], "a list is a call"),
        (["fn", "x", "x"], "write a function as"),
        (["fn", [1], 1], "result[1]: expected a string"),
        (["let", {"a b": 1}, 1], "'a b' cannot be a name"),
        (["let", 1], "write it as"),
        (["list", ["let", {"a": 1}, "a"], "a"], 'result[2]: "a" is not defined here'),
        (["by_rank", 1], "each of the 2 ranks"),
        (["Linear", ":bias"], "with a value after it"),
        (["Linear", ":bias", True, ":bias", False], "once"),
        (["Linear", ":bias", True, 2], "before the keywords"),
        (float("nan"), "not a finite number"),
        (["list", "float32[60000]", "float32[60000]"], "result[2]: a case may hold 100,000"),
        ("float32[99999999999,99999999999] 1", "33,554,432"),
        ("float32[0,99999999999]", "33,554,432"),
        (["Linear", 10**6, 10**6], "at most 512"),
        (["uniform", 10**6, 10**6], "at most 512"),
        (["repeat", 10**9, ["fn", ["i"], 1]], "at most 512"),
    ],
)
def test_a_bad_expression_names_its_field_and_cause(result, message):
    with pytest.raises(FieldError, match=re.escape(message)):
        lower(result)
