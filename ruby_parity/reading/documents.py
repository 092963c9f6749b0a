"""Reads and writes the versioned JSON files: cases, recordings and the ledger."""

import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeAlias

from ruby_parity.reading.errors import FieldError, HarnessError

Json: TypeAlias = Any

FORMAT = 1
MAX_DEPTH = 64
_LINE_WIDTH = 100
_TYPE_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    int: "a whole number",
    bool: "true or false",
}


@contextmanager
def reading(path: Path, max_mib: int = 256) -> Iterator[dict[str, Json]]:
    """Yields a file's fields, less `format`, and adds its name to errors in the block."""
    try:
        yield _without_format(_parse(path, max_mib))
    except HarnessError as error:
        raise HarnessError(f"{path}: {error}") from None


def check_fields(
    value: Json, field: str, types: Mapping[str, type], required: Collection[str] = ()
) -> None:
    """Checks that `value` is an object with known keys of the right types."""
    check_type(value, field, dict)
    prefix = f"{field}." if field else ""
    for key, item in value.items():
        if key not in types:
            raise FieldError(prefix + key, f"unknown field; {suggest(key, types)}")
        if types[key] is not object:
            check_type(item, prefix + key, types[key])
    for key in required:
        if key not in value:
            raise FieldError(prefix + key, "this field is required")


def check_type(value: Json, field: str, expected: type) -> None:
    """Checks a value's exact JSON type, so that `true` does not pass for a number."""
    if type(value) is not expected:
        raise FieldError(field, f"expected {_TYPE_NAMES[expected]}, got {brief(value)}")


def suggest(word: str, known: Collection[str]) -> str:
    """Words the cure for a misspelt name."""
    close = get_close_matches(word, list(known), n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of {', '.join(known)}"


def brief(value: Json, width: int = 160) -> str:
    """Shows a value on one line of limited width."""
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def write(path: Path, fields: Mapping[str, Json]) -> None:
    """Writes a versioned JSON file, with each small container on one line."""
    write_text(path, _layout({"format": FORMAT, **fields}, "") + "\n")


def write_text(path: Path, text: str) -> None:
    """Replaces a file in one step, so that an interruption leaves the old one whole."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise HarnessError(f"{path}: cannot write it ({error.strerror})") from None


def _parse(path: Path, max_mib: int) -> Json:
    too_deep = HarnessError(f"nested more than {MAX_DEPTH} levels deep; name its parts in `let`")
    try:
        with path.open("rb") as file:
            data = file.read(max_mib * 2**20 + 1)
        if len(data) > max_mib * 2**20:
            raise HarnessError(f"larger than {max_mib} MiB; split it into several files")
        document = json.loads(data, object_pairs_hook=_unique_keys)
    except OSError as error:
        raise HarnessError(f"cannot read it ({error.strerror})") from None
    except UnicodeDecodeError as error:
        raise HarnessError(f"byte {error.start} is not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        raise HarnessError(f"not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if _deeper_than(document, MAX_DEPTH):
        raise too_deep
    return document


def _unique_keys(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    unique: dict[str, Json] = {}
    for key, value in pairs:
        if key in unique:
            raise FieldError(key, "this key stands twice in one object; rename or remove one")
        unique[key] = value
    return unique


def _deeper_than(value: Json, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_deeper_than(child, depth - 1) for child in children)


def _without_format(document: Json) -> dict[str, Json]:
    if not isinstance(document, dict) or "format" not in document:
        raise FieldError("format", f'missing; the file must be an object with "format": {FORMAT}')
    version = document.pop("format")
    check_type(version, "format", int)
    if version != FORMAT:
        cure = "upgrade mlx-nn-utils" if version > FORMAT else "correct the number"
        raise FieldError("format", f"this release reads format {FORMAT}, not {version}; {cure}")
    return document


def _layout(value: Json, indent: str) -> str:
    line = json.dumps(value)
    if not isinstance(value, dict | list) or not value or len(indent + line) <= _LINE_WIDTH:
        return line
    inner = indent + "  "
    if isinstance(value, dict):
        rows = [f"{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items()]
    else:
        rows = [_layout(item, inner) for item in value]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(rows) + f"\n{indent}{line[-1]}"
