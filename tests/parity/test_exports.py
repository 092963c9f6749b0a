import json
from xml.etree import ElementTree

import pytest

from ruby_parity import exports, recordings
from ruby_parity.report import Report
from ruby_parity.verdicts import Result, Verdict, judge


@pytest.fixture
def report(make_case, copied):
    one, two = [{"result": "float32[] 1"}], [{"result": "float32[] 2"}]
    crash = [{"error": "crash", "message": "\x1b[31m<red> & \x00"}]
    results = [
        judge(make_case(name="a/same"), one, one, None, "1.0"),
        judge(make_case(name="a/other"), one, two, None, "1.0"),
        judge(make_case(name="b/crash"), one, crash, None, "1.0"),
        Result(make_case(name="b/absent"), Verdict.SKIPPED, "no MPI"),
    ]
    python = {"python": "3.10", "mlx": "1.0", "device": "cpu"}
    return Report("recorded", [recordings.load(copied).provenance], python, results=results)


def test_json_has_the_counts_and_both_values(report):
    document = json.loads(exports.to_json(report))
    assert document["mode"] == "recorded"
    assert list(document["counts"].values()) == [1, 0, 0, 2, 1]
    (difference,) = document["cases"][1]["differences"]
    assert (difference["expected"], difference["actual"]) == ("1.0", "2.0")


def test_junit_parses_whatever_a_runner_printed(report):
    suite = ElementTree.fromstring(exports.to_junit(report))
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["4", "2", "1"]
    assert [test[0].tag for test in suite] == ["system-out", "failure", "failure", "skipped"]
    assert "<red> &" in suite[2][0].text


def test_markdown_opens_and_closes_with_the_mode(report):
    first, *body, last = exports.to_markdown(report).splitlines()
    assert "RECORDED" in first
    assert last.startswith("**FAILED against the RECORDED gem")
    assert "| a | 1 | 0 | 0 | 1 | 0 |" in body
    assert "- skipped, `b/absent`: no MPI" in body
