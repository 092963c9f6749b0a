"""The rules of judgement, on made-up outcomes. None of these stands for the gem."""

import pytest

from ruby_parity.judging.ledger import Entry
from ruby_parity.judging.verdicts import Verdict, judge

ONE, NEARLY_ONE, TWO, THREE = (
    [{"result": f"float32[] {value}", "calls": {"f": 2}}] for value in (1, 1.000001, 2, 3)
)
RAISED, CRASHED = [{"error": "other"}], [{"error": "crash"}]
LISTED = Entry("A reason.", ["1.0"], {"gem": ONE, "python": [{"result": "float32[] 2"}]})


@pytest.mark.parametrize(
    ("gem", "python", "fields", "verdict"),
    [
        (ONE, ONE, {}, Verdict.IDENTICAL),
        (ONE, NEARLY_ONE, {}, Verdict.TOLERATED),
        (ONE, NEARLY_ONE, {"exact": True}, Verdict.FAILURE),
        (ONE, TWO, {}, Verdict.FAILURE),
        (RAISED, RAISED, {}, Verdict.FAILURE),
        (RAISED, RAISED, {"raises": True}, Verdict.IDENTICAL),
        (RAISED, ONE, {"raises": True}, Verdict.FAILURE),
        (ONE, ONE, {"raises": True}, Verdict.FAILURE),
        (CRASHED, CRASHED, {"raises": True}, Verdict.FAILURE),
    ],
)
def test_an_unlisted_case(make_case, gem, python, fields, verdict):
    assert judge(make_case(**fields), gem, python, None, "1.0").verdict is verdict


def test_a_listed_case_with_both_listed_results_is_a_known_divergence(make_case):
    result = judge(make_case(), ONE, TWO, LISTED, "1.0")
    assert (result.verdict, result.reason) == (Verdict.DIVERGENCE, "A reason.")
    assert not result.notes


def test_the_same_results_from_an_unlisted_gem_are_known_with_a_note(make_case):
    result = judge(make_case(), ONE, TWO, LISTED, "2.0")
    assert (result.verdict, result.reason) == (Verdict.DIVERGENCE, "A reason.")
    assert "does not list gem 2.0" in result.notes[0]


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(
    ("gem", "python", "reason"),
    [
        (TWO, TWO, "has gone"),
        (ONE, ONE, "has gone"),
        (THREE, TWO, "the gem side does not give"),
        (ONE, THREE, "the python side does not give"),
        (ONE, [{**TWO[0], "calls": {"f": 1}}], "the python side does not give"),
        (CRASHED, TWO, "the gem side does not give"),
    ],
)
def test_the_ledger_is_strict(make_case, gem, python, version, reason):
    result = judge(make_case(), gem, python, LISTED, version)
    assert result.verdict is Verdict.FAILURE
    assert reason in result.reason


def test_an_entry_without_results_excuses_nothing(make_case):
    result = judge(make_case(), ONE, TWO, Entry("A reason.", ["1.0"], {}), "1.0")
    assert result.verdict is Verdict.FAILURE


LOOKUP_GRADIENT = ["value_and_grad", ["Embedding", 2, 2]]


@pytest.mark.parametrize(
    ("result", "python", "on_metal", "verdict", "noted"),
    [
        (LOOKUP_GRADIENT, NEARLY_ONE, True, Verdict.TOLERATED, True),
        (LOOKUP_GRADIENT, TWO, True, Verdict.FAILURE, True),
        (LOOKUP_GRADIENT, NEARLY_ONE, False, Verdict.FAILURE, False),
        (["average_gradients", "float32[1]"], NEARLY_ONE, True, Verdict.FAILURE, False),
    ],
)
def test_metal_lifts_exact_only_for_atomic_sums(
    make_case, result, python, on_metal, verdict, noted
):
    judged = judge(make_case(result, exact=True), ONE, python, None, "1.0", on_metal=on_metal)
    assert (judged.verdict, bool(judged.notes)) == (verdict, noted)


@pytest.mark.parametrize(
    ("on_metal", "verdict"), [(True, Verdict.DIVERGENCE), (False, Verdict.FAILURE)]
)
def test_only_the_cpu_must_give_the_bits_in_the_ledger(make_case, on_metal, verdict):
    case = make_case(exact=True)
    assert judge(case, NEARLY_ONE, TWO, LISTED, "1.0", on_metal=on_metal).verdict is verdict
