"""The rules for Metal. They are read off the cases, so nothing here needs a GPU."""

import pytest

from ruby_parity.judging import metal
from ruby_parity.reading import cases, fuzz


@pytest.mark.parametrize(
    ("result", "fields"),
    [
        ("float64[2]", {}),
        (["astype", "float32[2]", "float64"], {}),
        (["average_gradients", "float32[2]", ":communication_type", "float64"], {}),
        (["fn", [], {"deep": ["list", "float64[0]"]}], {}),
        ("x", {"let": {"x": "float64[] 1"}}),
        (["by_rank", "float32[1]", "float64[1]"], {"ranks": 2}),
    ],
)
def test_float64_anywhere_is_an_obstacle(make_case, result, fields):
    assert "no float64" in metal.obstacle(make_case(result, **fields))


@pytest.mark.parametrize(
    "result",
    ["'float64'", {"float64": 1}, ["fn", ["float64"], "float64"], "int64[1]", "complex64[1]"],
)
def test_a_mere_mention_or_another_wide_dtype_is_none(make_case, result):
    assert metal.obstacle(make_case(result, name="float64", about="float64[2]")) is None


def test_a_complex_lookup_is_an_obstacle_only_with_its_gradient(make_case):
    lookup = ["fn", ["x"], ["take_along_axis", "x", "int32[1] 0", 0]]
    assert metal.obstacle(make_case([lookup, "complex64[2]"])) is None
    assert "complex64" in metal.obstacle(make_case([["grad", lookup], "complex64[2]"]))


def test_metal_runs_all_but_two_built_in_cases_and_keeps_each_exact_one_exact():
    ours = cases.load(cases.BUILT_IN) + fuzz.draw(100, seed=0)
    skipped = {case.name for case in ours if metal.obstacle(case)}
    assert skipped == {"dtypes/float64", "dtypes/every-bit-crosses"}
    assert {case.exact for case in ours if metal.sums_with_atomics(case)} == {False}
