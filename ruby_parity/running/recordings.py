"""The real gem's outcomes, stored in `recordings/` beside each case file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ruby_parity.reading import documents
from ruby_parity.reading.cases import Case
from ruby_parity.reading.documents import Json, check_fields
from ruby_parity.reading.errors import HarnessError
from ruby_parity.running import outcomes
from ruby_parity.running.outcomes import Outcome

_PROVENANCE = dict.fromkeys(("gem", "mlx", "ruby", "platform", "utils_sha256", "device"), str)
_FILE_FIELDS = {"provenance": dict, "cases": dict}
_CASE_FIELDS = {"digest": str, "outcomes": list}


@dataclass(frozen=True)
class Recording:
    """What the gem did with the cases of one file, and which gem it was."""

    provenance: Mapping[str, str]
    cases: Mapping[str, Json]

    def outcomes_of(self, case: Case) -> list[Outcome] | None:
        """Returns the gem's outcomes, or None if the case is new or has changed."""
        entry = self.cases.get(case.name)
        return entry["outcomes"] if entry and entry["digest"] == case.digest else None


def path_for(case_file: Path) -> Path:
    """Says where a case file's recording lives."""
    return case_file.parent / "recordings" / case_file.name


def load(case_file: Path) -> Recording:
    """Reads the recording of a case file."""
    path = path_for(case_file)
    if not path.exists():
        raise HarnessError(
            f"{case_file} has no recording at {path}; where the gem is installed, run it with "
            "--gem live, or once with --record"
        )
    with documents.reading(path) as document:
        check_fields(document, "", _FILE_FIELDS, required=_FILE_FIELDS)
        check_fields(document["provenance"], "provenance", _PROVENANCE, required=_PROVENANCE)
        for name, entry in document["cases"].items():
            check_fields(entry, f"cases.{name}", _CASE_FIELDS, required=_CASE_FIELDS)
            outcomes.check_stored(entry["outcomes"], f"cases.{name}.outcomes")
        return Recording(**document)


def save(
    case_file: Path, provenance: Mapping[str, str], seen: Sequence[tuple[Case, Sequence[Outcome]]]
) -> None:
    """Replaces the recording of a case file."""
    entries = {
        case.name: {"digest": case.digest, "outcomes": outcomes.without_messages(gem)}
        for case, gem in seen
    }
    documents.write(path_for(case_file), {"provenance": provenance, "cases": entries})
