"""A report as JSON, JUnit XML or Markdown."""

import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

from ruby_parity.judging.report import Report
from ruby_parity.judging.verdicts import Result, Verdict
from ruby_parity.reading.documents import FORMAT

_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
# Letters and digits, joined by marks that mean nothing there, with a sentence's marks around them.
_PLAIN_WORD = re.compile(r"(?!.*www\.)\(?[^\W_]+([-_.'/][^\W_]+)*[),.;:]*", re.IGNORECASE)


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
    """Returns a summary for a CI job's page, in which no name or message acts as markup."""
    parts = [f"### {_text(report.headline())}", _table(*report.table())]
    for result in report.having(Verdict.FAILURE):
        parts += [f"Failed: {_code(result.case.name)}", _block(report.explain(result))]
    for verdict in (Verdict.DIVERGENCE, Verdict.SKIPPED):
        parts.append("\n".join(map(_item, report.having(verdict))))
    parts += map(_text, report.notes())
    return "\n\n".join([*filter(None, parts), f"**{report.conclusion()}**\n"])


def _table(header: list[str], *rows: list[str]) -> str:
    # A bar ends a cell even inside a code span.
    cells = [[_text(cell).replace("|", r"\|") for cell in row] for row in rows]
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *cells])


def _item(result: Result) -> str:
    return f"- {result.verdict.value}, {_code(result.case.name)}: {_text(result.reason)}"


def _text(text: str) -> str:
    """Puts each word that could be markup in a code span.

    Backslashes would not do: GitHub finds addresses, mentions and emoji after it removes them.
    """
    return " ".join(word if _PLAIN_WORD.fullmatch(word) else _code(word) for word in text.split())


def _code(line: str) -> str:
    ticks, padding = _fence(line, 1), " " if line != line.strip("` ") else ""
    return f"{ticks}{padding}{line}{padding}{ticks}"


def _block(text: str) -> str:
    ticks = _fence(text, 3)
    return f"{ticks}text\n{text}\n{ticks}"


def _fence(text: str, shortest: int) -> str:
    """Returns more backticks than stand in a row anywhere in `text`."""
    return "`" * max([shortest, *(len(run) + 1 for run in re.findall("`+", text))])


FORMATS = {"json": to_json, "junit": to_junit, "markdown": to_markdown}
