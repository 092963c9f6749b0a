"""What a run found, and its wording for a terminal."""

import os
import shlex
import sys
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ruby_parity.judging.verdicts import Result, Verdict
from ruby_parity.reading.cases import Case

_MARKS = dict(zip(Verdict, ".~dFs", strict=True))
_MARKS_PER_LINE = 70
_DIFFERENCES_SHOWN = 5


@dataclass
class Report:
    """A run's setting and results.

    Attributes:
        mode: `live` or `recorded`.
        gems: The provenance of each gem compared with. Recordings may come from several.
        options: The options, besides `--gem`, that a rerun needs.
    """

    mode: str
    gems: Sequence[Mapping[str, str]]
    python: Mapping[str, str]
    options: Sequence[str] = ()
    results: list[Result] = field(default_factory=list)
    seconds: float = 0

    @property
    def status(self) -> int:
        """The exit status: 0 for parity, 1 for a failure, 2 if every case was skipped."""
        if len(self.having(Verdict.SKIPPED)) == len(self.results):
            return 2
        return 1 if self.having(Verdict.FAILURE) else 0

    def having(self, verdict: Verdict) -> list[Result]:
        """Returns the results with one verdict."""
        return [result for result in self.results if result.verdict is verdict]

    def headline(self) -> str:
        """The first line: what is compared with what."""
        gems = " and ".join(
            f"{gem['gem']} (MLX {gem['mlx']}, {gem['platform']}, {gem['device']})"
            for gem in self.gems
        )
        python = "Python {python} (MLX {mlx}, {device})".format_map(self.python)
        return f"{python} against the {self.mode.upper()} gem {gems}"

    def conclusion(self) -> str:
        """The last line: whether there is parity, and with what."""
        word = ("PARITY", "FAILED", "NOTHING RAN")[self.status]
        counts = ", ".join(f"{len(self.having(v))} {v.value}" for v in Verdict if self.having(v))
        return f"{word} against the {self.mode.upper()} gem: {counts} ({self.seconds:.1f} s)"

    def table(self) -> list[list[str]]:
        """Counts the verdicts of each group of cases, under a header row."""
        groups: dict[str, Counter[Verdict]] = {}
        for result in self.results:
            groups.setdefault(result.case.group, Counter())[result.verdict] += 1
        rows = [[name, *(str(groups[name][v]) for v in Verdict)] for name in sorted(groups)]
        return [["cases", *(verdict.value for verdict in Verdict)], *rows]

    def notes(self) -> list[str]:
        """Words each note once, with the number of cases that have it."""
        counts = Counter(note for result in self.results for note in result.notes)
        return [f"note on {n} case{'s' * (n > 1)}: {note}" for note, n in counts.items()]

    def explain(self, result: Result) -> str:
        """Says why a case failed, where, with both values, and how to run it again."""
        lines = [result.reason]
        for difference in result.differences[:_DIFFERENCES_SHOWN]:
            lines.append(f"at {difference.path}")
            lines.append(f"  {result.labels[0]:6}  {difference.expected}")
            lines.append(f"  {result.labels[1]:6}  {difference.actual}")
        if len(result.differences) > _DIFFERENCES_SHOWN:
            lines.append(f"and {len(result.differences) - _DIFFERENCES_SHOWN} more differences")
        for side, outcomes in (("gem", result.gem), ("python", result.python)):
            for message in dict.fromkeys(o["message"] for o in outcomes if "message" in o):
                lines += [f"{side} said:", textwrap.indent(message.rstrip(), "  ")]
        return "\n".join([*lines, f"rerun: {self.rerun(result.case)}"])

    def rerun(self, case: Case) -> str:
        """Returns the shell command that runs one case again."""
        command = [sys.executable, "-m", "ruby_parity", "--gem", self.mode, *self.options]
        folder = os.environ.get("MLX_RUBY_LIB") if self.mode == "live" else None
        prefix = f"MLX_RUBY_LIB={shlex.quote(folder)} " if folder else ""
        return prefix + shlex.join([*command, f"--filter={case.name}", str(case.file)])

    def text(self) -> str:
        """Everything that follows the progress marks."""
        failures = [
            f"FAILED {result.case.name}\n{textwrap.indent(self.explain(result), '  ')}"
            for result in self.having(Verdict.FAILURE)
        ]
        skips = [f"skipped {r.case.name}: {r.reason}" for r in self.having(Verdict.SKIPPED)]
        remarks = "\n".join([*skips, *self.notes()])
        parts = [_aligned(self.table()), *failures, remarks, self.conclusion()]
        return "\n\n".join(filter(None, parts))


def progress(result: Result, done: int, total: int) -> str:
    """Returns a case's progress mark, with a count at the end of each line of marks."""
    ends_line = done % _MARKS_PER_LINE == 0 or done == total
    return _MARKS[result.verdict] + (f" {done}/{total}\n" if ends_line else "")


def _aligned(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, counts, widths)]) for name, *counts in rows
    )
