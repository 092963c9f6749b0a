"""Runs cases in Python and against the gem, live or recorded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ruby_parity.judging import metal
from ruby_parity.judging.ledger import Ledger
from ruby_parity.judging.verdicts import Result, Verdict, judge
from ruby_parity.reading.cases import Case
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import backends, recordings, sides
from ruby_parity.running.outcomes import Outcome, crashed_or_hung
from ruby_parity.running.pool import Command
from ruby_parity.running.recordings import Recording
from ruby_parity.running.sides import Side


@dataclass
class Comparison:
    """Both sides, ready to run cases.

    Attributes:
        gem: The live gem, or None when `recorded` stands for it.
        provenance: Which gem each case file is compared with.
    """

    python: Side
    python_versions: Mapping[str, str]
    gem: Side | None
    recorded: Mapping[Path, Recording]
    provenance: Mapping[Path, Mapping[str, str]]
    ledger: Ledger

    def run(self, cases: Sequence[Case]) -> Iterator[Result]:
        """Yields results in the order that starts the fewest processes."""
        for case in sorted(cases, key=lambda c: (c.backend != "ring", c.backend, c.mixed, c.ranks)):
            yield self._run(case)

    def record(self, results: Sequence[Result]) -> list[Result]:
        """Stores the live gem's outcomes, and pins the ledger's entries that have no results.

        Returns:
            The results, with the newly pinned cases judged again.
        """
        results = [self._pin(result) for result in results]
        kept = [
            result for result in results if not (result.case.mixed or self._obstacle(result.case))
        ]
        for result in kept:
            if not result.gem or (
                crashed_or_hung(result.gem) and result.verdict is Verdict.FAILURE
            ):
                raise HarnessError(
                    f"nothing was recorded, since the gem gave no outcome for {result.case.name}: "
                    f"{result.reason}"
                )
        for file, provenance in self.provenance.items():
            recordings.save(
                file, provenance, [(r.case, r.gem) for r in kept if r.case.file == file]
            )
        return results

    def _run(self, case: Case) -> Result:
        if case.mixed and self.gem is None:
            return Result(case, Verdict.SKIPPED, "a mixed ring needs the live gem")
        if case.backend == "mpi" and not backends.mpi_library():
            return Result(case, Verdict.SKIPPED, "Open MPI is not installed")
        if obstacle := self._obstacle(case):
            return Result(case, Verdict.SKIPPED, obstacle)
        gem = self.gem.run(case) if self.gem else self.recorded[case.file].outcomes_of(case)
        if gem is None:
            reason = "the case is new or has changed since its recording; run --record"
            return Result(case, Verdict.FAILURE, reason)
        return self._judge(case, gem, self.python.run(case))

    def _judge(self, case: Case, gem: Sequence[Outcome], python: Sequence[Outcome]) -> Result:
        entry, version = self.ledger.entries.get(case.name), self.provenance[case.file]["gem"]
        return judge(case, gem, python, entry, version, on_metal=self._on_metal(case))

    def _on_metal(self, case: Case) -> bool:
        """Whether the gem runs on Metal, or was recorded there. Python is never there alone."""
        return self.provenance[case.file]["device"] == "metal"

    def _obstacle(self, case: Case) -> str | None:
        return metal.obstacle(case) if self._on_metal(case) else None

    def _pin(self, result: Result) -> Result:
        case = result.case
        entry = self.ledger.entries.get(case.name)
        if entry is None or entry.is_pinned or not result.gem or self._on_metal(case):
            return result
        truth = replace(
            self.python, name="the ledger's truth", command=sides.TRUTH, even_ranks=None
        )
        with truth.running():
            entry.pin(result.gem, truth.run(case))
        self.ledger.save()
        return self._judge(case, result.gem, result.python)


@contextmanager
def start(
    cases: Sequence[Case], ruby: Command | None, ledger: Ledger, device: str, timeout: float
) -> Iterator[Comparison]:
    """Starts both sides, the gem live if `ruby` is given, and ends every process afterwards."""
    files = dict.fromkeys(case.file for case in cases)
    python = Side("Python", sides.PYTHON, device, timeout, even_ranks=ruby)
    gem = Side("the gem", ruby, device, timeout) if ruby else None
    with ExitStack() as stack:
        if gem:
            recorded = {}
            provenance: dict[Path, Mapping[str, str]] = dict.fromkeys(
                files, stack.enter_context(gem.running())
            )
        else:
            recorded = {file: _recording(file, device) for file in files}
            provenance = {file: recording.provenance for file, recording in recorded.items()}
        versions = stack.enter_context(python.running())
        yield Comparison(python, versions, gem, recorded, provenance, ledger)


def _recording(case_file: Path, device: str) -> Recording:
    recording = recordings.load(case_file)
    if device == "gpu" and recording.provenance["device"] != "metal":
        raise HarnessError(
            f"--device gpu needs both sides on Metal, but {case_file.name} was recorded on the "
            "CPU; use --gem live on an Apple-silicon Mac, or --device cpu"
        )
    return recording
