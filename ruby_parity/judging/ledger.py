"""The known divergences: where the gem is wrong, what it gives, and what is right."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ruby_parity.reading import documents
from ruby_parity.reading.documents import Json, check_fields
from ruby_parity.reading.errors import FieldError
from ruby_parity.running import outcomes
from ruby_parity.running.outcomes import Outcome

BUILT_IN = Path(__file__).parents[1] / "ledger.json"

_FAULT_FIELDS = {"reason": str, "gem_versions": list, "cases": dict}
_CASE_FIELDS = {"python_trace": dict, "gem": list, "python": list}


@dataclass(frozen=True)
class Entry:
    """One listed case. `results` is its object in the ledger file."""

    reason: str
    gem_versions: Sequence[str]
    results: dict[str, Json]

    @property
    def is_pinned(self) -> bool:
        """Whether both results have been filled in."""
        return "gem" in self.results and "python" in self.results

    @property
    def gem(self) -> list[Outcome]:
        """What the gem must give."""
        return list(self.results["gem"])

    @property
    def python(self) -> list[Outcome]:
        """What Python must give: the truth, with the gem's trace unless another is stated."""
        stated = self.results.get("python_trace", {})
        return [
            {**truth, **{key: gem[key] for key in outcomes.TRACE if key in gem}, **stated}
            for truth, gem in zip(self.results["python"], self.gem, strict=False)
        ]

    def pin(self, gem: Sequence[Outcome], truth: Sequence[Outcome]) -> None:
        """Fills in both results. The truth neither recomputes nor reduces, so its trace is cut."""
        self.results["gem"] = outcomes.without_messages(gem)
        self.results["python"] = [
            {key: outcome[key] for key in ("result", "error") if key in outcome}
            for outcome in truth
        ]


class Ledger:
    """A ledger file, with its entries by case name."""

    def __init__(self, path: Path = BUILT_IN) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        with documents.reading(path) as self._document:
            check_fields(self._document, "", {"divergences": list}, required=("divergences",))
            for index, fault in enumerate(self._document["divergences"]):
                self._add(fault, f"divergences[{index}]")

    def save(self) -> None:
        """Writes the file again, with the results pinned since it was read."""
        documents.write(self.path, self._document)

    def _add(self, fault: Json, field: str) -> None:
        check_fields(fault, field, _FAULT_FIELDS, required=_FAULT_FIELDS)
        for version in fault["gem_versions"]:
            documents.check_type(version, f"{field}.gem_versions", str)
        for name, results in fault["cases"].items():
            place = f"{field}.cases.{name}"
            if name in self.entries:
                raise FieldError(place, "this case is listed twice; remove one")
            check_fields(results, place, _CASE_FIELDS)
            check_fields(results.get("python_trace", {}), f"{place}.python_trace", outcomes.TRACE)
            for side in ("gem", "python"):
                outcomes.check_stored(results.get(side, []), f"{place}.{side}")
            self.entries[name] = Entry(fault["reason"], fault["gem_versions"], results)
