"""Reading the rows of a JSON, CSV, TSV or Parquet file, one at a time and each after its place."""

import csv
import json
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, TextIO

from ..errors import Error, refusing
from .rows import MAX_CHARACTERS, TOO_LONG, BadRow, as_json, decode_json, from_json, load_json

SUFFIXES = (".jsonl", ".json", ".parquet", ".csv", ".tsv")

Placed = Iterator[tuple[str, Any]]

AS_RECORDS = 'If pandas wrote the file, give to_json orient="records"'

_LONGEST = 12 * MAX_CHARACTERS
"""JSON may take twelve characters to write one."""
_SPACE = re.compile(r"\s*")
_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""")
_STRUCTURED = ("messages", "conversations", "history", "prompt", "completion", "chosen", "rejected")


def read(path: Path) -> Placed:
    """Read a file by its suffix, and one with another suffix as JSON."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        yield from _parquet(path)
        return
    try:
        with refusing(f"Cannot read {path}", OSError), path.open(encoding="utf-8-sig") as file:
            if suffix in (".csv", ".tsv"):
                yield from _table(path, file, "excel" if suffix == ".csv" else "excel-tab")
            else:
                yield from _json(path, file)
    except UnicodeDecodeError as error:  # Its position is one in a buffer.
        near = error.object[max(error.start - 30, 0) : error.end + 10]
        raise Error(
            f"Cannot read {path} as UTF-8, near {near!r}. Save it as UTF-8, in one of the formats "
            f"{', '.join(SUFFIXES)}. Workbooks (.xlsx) and archives (.gz, .zip) are not read."
        ) from None


def numbered(name: str, rows: Iterable[Any], is_arrow: bool) -> Placed:
    """Take rows that are Python's objects already."""
    for number, row in enumerate(rows, 1):
        place = f"{name}, row {number}"
        try:
            yield place, as_json(row, is_arrow)
        except BadRow as fault:
            raise Error(f"{place}: {fault}.") from None


def _lines(file: TextIO) -> Iterator[str]:
    """Never hold more of a line than it takes to see that it is too long."""
    for line in iter(partial(file.readline, _LONGEST + 1), ""):
        yield line.removeprefix("\ufeff")  # Each of several joined files may start with one.


def _json(path: Path, file: TextIO) -> Placed:
    name, is_first = str(path), True
    for number, line in enumerate(_lines(file), 1):
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            yield from _array(name, "\n" * (number - 1) + line + file.read())
            return
        is_first, place = False, f"{name}, line {number}"
        try:
            if len(line) > _LONGEST:
                raise BadRow(TOO_LONG)
            yield place, load_json(line.rstrip())
        except BadRow as fault:
            raise Error(f"{place}: {fault}.") from None
        except json.JSONDecodeError as error:
            raise _not_json(place, error) from None


def _array(name: str, text: str) -> Placed:
    """Parse one row at a time, so that each has a line, and only one is held."""

    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    start, line, counted, number = after_space(text.index("[") + 1), 1, 0, 0
    try:
        while not text.startswith("]", start):
            line, counted, number = line + text.count("\n", counted, start), start, number + 1
            place = f"{name}, row {number} (line {line})"
            row, end = decode_json(text, start)
            yield place, row
            if text.startswith(",", start := after_space(end)):
                start = after_space(start + 1)
            elif not text.startswith("]", start):
                raise json.JSONDecodeError("Expecting ',' delimiter", text, start)
        if (end := after_space(start + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except BadRow as fault:
        raise Error(f"{place}: {fault}.") from None
    except json.JSONDecodeError as error:
        raise _not_json(f"{name}, line {error.lineno}", error) from None


def _not_json(place: str, error: json.JSONDecodeError) -> Error:
    return Error(
        f"{place}: not JSON at column {error.colno} ({error.msg}). "
        f"Write one object a line, or one array of objects. {AS_RECORDS}."
    )


def _table(path: Path, file: TextIO, dialect: str) -> Placed:
    """Each cell is text, and an empty one is null. Messages are written as JSON."""
    reader, names = csv.reader(_lines(file), dialect, strict=True), list[str]()
    while True:
        place = f"{path}, line {reader.line_num + 1}"
        usual = csv.field_size_limit(_LONGEST)  # The limit is the whole process's.
        try:
            if (cells := next(reader, None)) is None:
                return
            if (size := sum(map(len, cells))) > _LONGEST - len(cells):
                raise BadRow(TOO_LONG)
            if dialect == "excel-tab" and _swallows_rows(cells):
                raise BadRow(
                    "a cell starts with a quote, and so takes in the next lines, which look like "
                    "rows. If they are, put the cell in quotes and double each quote inside it; "
                    "if not, save the table as .csv"
                )
            row = _record(names, cells) if names else None
            if size > MAX_CHARACTERS:
                as_json(row)
        except (csv.Error, BadRow) as error:
            fault = TOO_LONG if "field limit" in str(error) else error
            if isinstance(fault, csv.Error):
                fault = f"{fault}. Put the cell in quotes, and double each quote inside it"
            raise Error(f"{place}: {fault}.") from None
        finally:
            csv.field_size_limit(usual)
        if row:
            yield place, row
        elif not names and any(map(str.strip, cells)):
            names = [cell.strip() for cell in cells]


def _swallows_rows(cells: list[str]) -> bool:
    """Tell a row of a TSV file whose lines would each be a whole row if quotes were only text."""
    lines = list(filter(None, "\t".join(cells).split("\n")))
    are_rows = (line.count("\t") == len(cells) - 1 and line[0] != "\t" for line in lines[1:])
    return len(cells) > 1 and len(lines) > 1 and "\t" in lines[0] and all(are_rows)


def _record(names: list[str], cells: list[str]) -> dict[str, Any] | None:
    """Give nothing for an empty row, or for the header of a further file that was appended."""
    if not any(map(str.strip, cells)) or (len(names) > 1 and cells == names):
        return None
    named = list(filter(None, names))
    if len(set(named)) < len(named):
        raise BadRow(f"two columns have the same name: {names}. Rename one")
    row: dict[str, Any] = dict.fromkeys(named)
    first = names.index(named[0])  # Before it is pandas' index, which has no name.
    for number, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
        if name:
            is_json = _MESSAGES.match(cell) and name.lower() in _STRUCTURED
            row[name] = from_json(cell, repr(name)) if is_json else cell or None
        elif number < first and any(map(str.strip, cells[first:])):
            row[f"column {number + 1}"] = cell
        elif cell.strip() and not (number < first and cell.isdigit()):
            raise BadRow(
                f"cell {number + 1} is under no column's name: the first row has {names}, and must "
                "be the header. Separate cells by commas in a .csv file and by tabs in a .tsv "
                "file, and put a cell that holds the separator in quotes"
            )
    return row


def _parquet(path: Path) -> Placed:
    import pyarrow
    import pyarrow.parquet

    def rows(file: Any) -> Iterator[Any]:
        kind = pyarrow.struct(list(file.schema_arrow))
        has_json = "arrow.json" in str(kind)
        for batch in file.iter_batches(256):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                yield _with_json_parsed(row, kind) if has_json else row

    errors = OSError, ValueError, KeyError, pyarrow.ArrowException
    with refusing(f"Cannot read {path}", *errors), pyarrow.parquet.ParquetFile(path) as file:
        yield from numbered(str(path), rows(file), is_arrow=True)


def _with_json_parsed(value: Any, kind: Any) -> Any:
    """Arrow gives a value of its type JSON as the text."""
    if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
        return load_json(value)
    if isinstance(value, list):
        return [_with_json_parsed(item, kind.value_type) for item in value]
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {f.name: _with_json_parsed(value[f.name], f.type) for f in kind.fields}
    return value
