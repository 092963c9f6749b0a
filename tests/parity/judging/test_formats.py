import json
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ruby_parity.judging import formats
from ruby_parity.judging.report import Report
from ruby_parity.judging.verdicts import Result, Verdict, judge
from ruby_parity.running import recordings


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
    document = json.loads(formats.to_json(report))
    assert document["mode"] == "recorded"
    assert list(document["counts"].values()) == [1, 0, 0, 2, 1]
    (difference,) = document["cases"][1]["differences"]
    assert (difference["expected"], difference["actual"]) == ("1.0", "2.0")


def test_junit_parses_whatever_a_runner_printed(report):
    suite = ElementTree.fromstring(formats.to_junit(report))
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["4", "2", "1"]
    assert [test[0].tag for test in suite] == ["system-out", "failure", "failure", "skipped"]
    assert "<red> &" in suite[2][0].text


def test_markdown_opens_and_closes_with_the_mode(report):
    first, *body, last = formats.to_markdown(report).splitlines()
    assert "RECORDED" in first
    assert last.startswith("**FAILED against the RECORDED gem")
    assert "| a | 1 | 0 | 0 | 1 | 0 |" in body
    assert "- skipped, `b/absent`: no MPI" in body


MARKUP = [
    "a|b \\| c",
    "`tick` and ``two``",
    "*a* __b__ ~~c~~ $d$",
    "<b>bold <!-- &amp;",
    "[link](page) ![image](file)",
    "www.example.com me@example.com @name #1 :tada:",
    "ends in a backslash \\",
    "ends in #",
    "one\n\n# two\n`````\n- three",
]


def rendered(report, make_case, text):
    """Parses a report with `text` in every place that a user, a ledger or a runner fills."""
    markdown_it = pytest.importorskip("markdown_it")
    name = " ".join(text.split())
    case = make_case(name=f"{name}/{name}")
    results = [
        judge(case, [{"result": 1}], [{"error": "other", "message": text}], None, "1.0"),
        Result(case, Verdict.DIVERGENCE, text, notes=[text]),
        Result(replace(case, name="plain", file=Path(f"{name}.json")), Verdict.SKIPPED, text),
    ]
    gems = [{**report.gems[0], "gem": text, "platform": text}]
    page = formats.to_markdown(replace(report, gems=gems, results=results))
    return markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(page)


@pytest.mark.parametrize("text", MARKUP)
def test_markdown_keeps_a_users_text_as_text(report, make_case, text):
    tokens = rendered(report, make_case, text)
    name = " ".join(text.split())
    *lines, _conclusion = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for line in lines for part in line} == {"text", "code_inline"}
    shown = ["".join(part.content for part in line) for line in lines]
    assert f"gem {name} (MLX" in shown[0]
    assert shown[7:] == [
        *(name, "0", "0", "1", "1", "1"),
        f"Failed: {name}/{name}",
        f"known divergence, {name}/{name}: {name}",
        f"skipped, plain: {name}",
        f"note on 1 case: {name}",
    ]
    prose = "".join(part.content for line in lines for part in line if part.type == "text")
    assert not any(mark in prose for mark in ("www.", "@", "#", ":tada:", "$"))
    (block,) = (token.content for token in tokens if token.type == "fence")
    assert name in " ".join(block.split())
    assert "rerun: " in block
