import re

import pytest

from ruby_parity.reading import cases, vocabulary
from ruby_parity.reading.errors import HarnessError


def test_the_built_in_cases_are_many_and_all_different():
    built_in = cases.load(cases.BUILT_IN)
    assert len({(case.digest, case.mixed) for case in built_in}) == len(built_in) >= 120
    assert {case.ranks for case in built_in if case.backend == "ring"} == {1, 2, 3, 4}


def test_the_case_format_page_lists_every_word(request):
    page = (request.config.rootpath / "docs/ruby/case-format.md").read_text(encoding="utf-8")
    assert [word for word in vocabulary.WORDS if not re.search(rf'[`"]{word}[`"]', page)] == []


def test_a_case_takes_the_settings_of_its_file_unless_it_has_its_own(case_file):
    entries = {"name": "a", "result": 1}, {"name": "b", "result": 1, "ranks": 3}
    assert [case.ranks for case in cases.load([case_file(*entries, ranks=2)])] == [2, 3]


def test_a_case_keeps_only_the_shared_names_that_it_needs(case_file):
    shared = {"x": 1, "unused": 2, "y": ["list", "x"]}
    (case,) = cases.load([case_file({"name": "a", "let": {"x": 3}, "result": "y"}, let=shared)])
    assert list(case.let.items()) == [("x", 3), ("y", ["list", "x"])]


@pytest.mark.parametrize(
    "change", [{"result": 2}, {"ranks": 2}, {"seed": 1}, {"backend": "mpi"}, {"let": {"a": 1}}]
)
def test_the_digest_follows_what_runs(make_case, change):
    assert make_case(**change).digest != make_case().digest


def test_the_digest_follows_key_order_but_not_prose(make_case):
    assert make_case({"a": 1, "b": 2}).digest != make_case({"b": 2, "a": 1}).digest
    assert make_case(about="Words.").digest == make_case().digest


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"rank": 2}, "rank: unknown field; did you mean 'ranks'"),
        ({"ranks": "2"}, 'ranks: expected a whole number, got "2"'),
        ({"ranks": 9}, "ranks: use 1 to 8"),
        ({"seed": -1}, "seed: use 0 to"),
        ({"backend": "tcp"}, "backend: unknown 'tcp'"),
        ({"backend": "broken", "ranks": 2}, "ranks: a broken backend"),
        ({"mixed": True}, "mixed: it needs a ring"),
        ({"ranks": 2, "result": ["by_rank", 1, "x"]}, 'result[2]: "x" is not defined'),
    ],
)
def test_a_bad_case_names_its_file_field_and_cause(case_file, fields, message):
    path = case_file({"name": "good", "result": 1}, {"name": "bad", "result": 1, **fields})
    with pytest.raises(HarnessError, match=re.escape(f"{path}: cases[1] (bad): {message}")):
        cases.load([path])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "cases: the list is empty"),
        ([3], "expected an object"),
        ([{"name": "a"}], "result: this field is required"),
        ([{"name": "a", "result": 1}] * 2, "'a' is also used in"),
    ],
)
def test_a_bad_list_of_cases_is_refused(case_file, entries, message):
    with pytest.raises(HarnessError, match=message):
        cases.load([case_file(*entries)])


def test_a_filter_prefers_the_exact_name(make_case):
    short, long = make_case(name="ab"), make_case(name="abc")
    assert cases.select([short, long], "ab") == [short]
    assert cases.select([short, long], "b") == [short, long]
    with pytest.raises(HarnessError, match="no case's name contains 'z'"):
        cases.select([short, long], "z")
