"""Loads and checks case files."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ruby_parity.reading import documents, program
from ruby_parity.reading.documents import Json, check_fields, suggest
from ruby_parity.reading.errors import FieldError, HarnessError

BUILT_IN = sorted((Path(__file__).parents[1] / "cases").glob("*.json"))
MAX_FILE_MIB = 4
MAX_RANKS = 8
BACKENDS = ("ring", "mpi", "broken")

# A file may set these for all its cases.
_SETTINGS = {"let": dict, "ranks": int, "backend": str, "seed": int, "exact": bool, "mixed": bool}
_FILE_FIELDS = {"about": str, "cases": list, **_SETTINGS}
_CASE_FIELDS = {"name": str, "about": str, "result": object, "raises": bool, **_SETTINGS}


@dataclass(frozen=True)
class Case:
    """One program that both languages run. docs/ruby/case-format.md describes the fields."""

    name: str
    file: Path
    let: Mapping[str, Json]
    result: Json
    about: str = ""
    ranks: int = 1
    backend: str = "ring"
    seed: int = 0
    exact: bool = False
    mixed: bool = False
    raises: bool = False

    @property
    def group(self) -> str:
        """The row of the report that counts this case: its name up to a slash, or its file."""
        return self.name.partition("/")[0] if "/" in self.name else self.file.stem

    @property
    def digest(self) -> str:
        """A checksum of all that decides the gem's outcome. Recordings store it."""
        essence = [self.ranks, self.backend, self.seed, self.let, self.result]
        return hashlib.sha256(json.dumps(essence).encode()).hexdigest()

    @cached_property
    def words(self) -> frozenset[str]:
        """The words of the vocabulary that any rank uses, dtypes among them."""
        return program.words_used(self.let, self.result, ranks=self.ranks)

    def requests(self) -> list[Json]:
        """Returns what each rank's runner is sent."""
        return [
            {
                "seed": self.seed,
                "program": program.lower(
                    self.let, self.result, seed=self.seed, rank=rank, ranks=self.ranks
                ),
            }
            for rank in range(self.ranks)
        ]


def load(paths: Sequence[Path]) -> list[Case]:
    """Reads case files, and checks every case before any of them runs."""
    cases: dict[str, Case] = {}
    for path in dict.fromkeys(paths):
        with documents.reading(path, MAX_FILE_MIB) as document:
            for case in _cases_in(document, path):
                if case.name in cases:
                    other = cases[case.name].file
                    raise FieldError("name", f"{case.name!r} is also used in {other}; rename one")
                cases[case.name] = case
    return list(cases.values())


def select(cases: Sequence[Case], text: str) -> list[Case]:
    """Returns the case named `text`, or else all whose name contains it."""
    chosen = [c for c in cases if c.name == text] or [c for c in cases if text in c.name]
    if not chosen:
        raise HarnessError(f"no case's name contains {text!r}; --list shows the names")
    return chosen


def build(fields: Json, file: Path, defaults: Mapping[str, Json] | None = None) -> Case:
    """Makes a checked case from its JSON fields and its file's settings."""
    check_fields(fields, "", _CASE_FIELDS, required=("name", "result"))
    defaults = defaults or {}
    let = _merged_let(defaults.get("let", {}), fields.get("let", {}), fields["result"])
    case = Case(**{**defaults, **fields, "let": let, "file": file})
    _check_settings(case)
    case.requests()
    return case


def _cases_in(document: dict[str, Json], path: Path) -> Iterator[Case]:
    check_fields(document, "", _FILE_FIELDS, required=("cases",))
    if not document["cases"]:
        raise FieldError("cases", "the list is empty; add a case")
    defaults = {key: document[key] for key in _SETTINGS if key in document}
    for index, fields in enumerate(document["cases"]):
        documents.check_type(fields, f"cases[{index}]", dict)
        try:
            yield build(fields, path, defaults)
        except FieldError as error:
            name = f" ({fields['name']})" if "name" in fields else ""
            raise FieldError(f"cases[{index}]{name}", str(error)) from None


def _check_settings(case: Case) -> None:
    if not case.name.strip() or not case.name.isprintable():
        raise FieldError("name", "write a name on one line")
    if not 1 <= case.ranks <= MAX_RANKS:
        raise FieldError("ranks", f"use 1 to {MAX_RANKS}, not {case.ranks}")
    if not 0 <= case.seed < 2**32:
        raise FieldError("seed", f"use 0 to {2**32 - 1}, not {case.seed}")
    if case.backend not in BACKENDS:
        raise FieldError("backend", f"unknown {case.backend!r}; {suggest(case.backend, BACKENDS)}")
    if case.backend == "broken" and case.ranks > 1:
        raise FieldError("ranks", "a broken backend joins no ranks; use 1")
    if case.mixed and (case.ranks == 1 or case.backend != "ring"):
        raise FieldError("mixed", "it needs a ring of 2 or more ranks; set `ranks`")


def _merged_let(shared: dict[str, Json], own: dict[str, Json], result: Json) -> dict[str, Json]:
    """Merges the file's `let` with the case's, less the file's names that the case never uses."""
    merged = {**shared, **own}
    used = {*own, *_strings(result)}
    for name in reversed(merged):
        if name in used:
            used.update(_strings(merged[name]))
    return {name: value for name, value in merged.items() if name in used}


def _strings(value: Json) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _strings(child)
