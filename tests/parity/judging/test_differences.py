import pytest

from ruby_parity.judging.differences import Difference, differences


def tolerated(left, right, **options):
    return [d.tolerated for d in differences([{"result": left}], [{"result": right}], **options)]


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("float32[1] 1", "float32[1] 1.0001"),
        ("float32[1] 1", "float16[1] 1"),
        ("float32[1] 1", "float32[] 1"),
        ("float32[1] inf", "float32[1] -inf"),
        ("float32[1] 1", "float32[1] nan"),
        ("float16[1] 1", "float16[1] 1.01"),
        ("complex64[1] 1 1", "complex64[1] 1 2"),
        ("int64[1] 9007199254740992", "int64[1] 9007199254740993"),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ({"a": None}, {}),
        ([1], [1, {}]),
        ({}, []),
        (None, {}),
        (True, 1),
    ],
)
def test_these_differ(left, right):
    assert tolerated(left, right) == tolerated(right, left) == [False]
    assert tolerated(left, left) == []


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("float32[1] 1", "float32[1] 1.000001"),
        ("float32[1] 0", "float32[1] -0"),
        ("float16[1] 1", "float16[1] 1.001"),
        ("bfloat16[1] 1", "bfloat16[1] 1.008"),
    ],
)
def test_rounding_is_tolerated_unless_the_case_is_exact(left, right):
    assert tolerated(left, right) == [True]
    assert tolerated(left, right, exact=True) == [False]


def test_even_an_exact_case_tolerates_another_nan():
    assert tolerated("float32[1] nan", "float32[1] 0xffc00000", exact=True) == [True]


def test_a_difference_has_its_rank_its_path_and_both_values():
    left = {"result": {"layers": [{"w": "float32[3] 1 2 3"}]}}
    right = {"result": {"layers": [{"w": "float32[3] 1.000001 2 4"}]}}
    path = 'rank 1: result["layers"][0]["w"], value 2 of float32[3] (1 of 3 differ)'
    assert differences([left, left], [left, right]) == [Difference(path, "3.0", "4.0")]


def test_the_trace_counts_and_the_message_does_not():
    left = {"error": "own", "calls": {"f": 2}, "message": "Ruby's words"}
    right = {"error": "own", "calls": {"f": 1}, "message": "Python's words"}
    assert differences([left], [right]) == [Difference('calls["f"]', "2", "1")]


def test_an_error_differs_from_a_result_and_a_missing_rank_from_any():
    assert [d.path for d in differences([{"error": "other"}], [{"result": None}])] == ["error"]
    assert [d.path for d in differences([], [{"result": None}])] == ["ranks"]
