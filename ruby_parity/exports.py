"""A report as JSON, JUnit XML or Markdown."""

import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

from ruby_parity.documents import FORMAT
from ruby_parity.report import Report
from ruby_parity.verdicts import Verdict

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def to_json(report: Report) -> str:
    """Returns every case's verdict and differences."""
    cases = [
        {
            "name": result.case.name,
            "file": str(result.case.file),
            "verdict": result.verdict.value,
            "reason": result.reason,
            "notes": result.notes,
            "compared": result.labels,
            "differences": [asdict(difference) for difference in result.differences],
        }
        for result in report.results
    ]
    document = {
        "format": FORMAT,
        "mode": report.mode,
        "gems": report.gems,
        "python": report.python,
        "seconds": round(report.seconds, 3),
        "counts": {verdict.value: len(report.having(verdict)) for verdict in Verdict},
        "cases": cases,
    }
    return json.dumps(document, indent=2) + "\n"


def to_junit(report: Report) -> str:
    """Returns one test suite, in which a known divergence passes."""
    suite = ElementTree.Element(
        "testsuite",
        name=report.headline(),
        tests=str(len(report.results)),
        failures=str(len(report.having(Verdict.FAILURE))),
        skipped=str(len(report.having(Verdict.SKIPPED))),
        time=f"{report.seconds:.3f}",
    )
    for result in report.results:
        case = result.case
        test = ElementTree.SubElement(suite, "testcase", classname=case.group, name=case.name)
        if result.verdict is Verdict.FAILURE:
            failure = ElementTree.SubElement(test, "failure", message=result.reason)
            failure.text = _NOT_IN_XML.sub("?", report.explain(result))
        elif result.verdict is Verdict.SKIPPED:
            ElementTree.SubElement(test, "skipped", message=result.reason)
        else:
            output = ElementTree.SubElement(test, "system-out")
            output.text = _NOT_IN_XML.sub("?", "\n".join([result.verdict.value, *result.notes]))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, encoding="unicode") + "\n"


def to_markdown(report: Report) -> str:
    """Returns a summary for a CI job's page."""
    header, *rows = report.table()
    table = [header, ["---", *["---:"] * (len(header) - 1)], *rows]
    parts = [f"### {report.headline()}", "\n".join(f"| {' | '.join(row)} |" for row in table)]
    for result in report.having(Verdict.FAILURE):
        parts.append(f"Failed: `{result.case.name}`\n\n````text\n{report.explain(result)}\n````")
    for verdict in (Verdict.DIVERGENCE, Verdict.SKIPPED):
        results = report.having(verdict)
        parts.append("\n".join(f"- {verdict.value}, `{r.case.name}`: {r.reason}" for r in results))
    parts += report.notes()
    return "\n\n".join([*filter(None, parts), f"**{report.conclusion()}**\n"])


FORMATS = {"json": to_json, "junit": to_junit, "markdown": to_markdown}
