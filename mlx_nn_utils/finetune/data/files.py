"""Finding the data, and reading its rows one at a time."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ..errors import Error, refusing
from ..config import Config
from .formats import BadRow, Row

SPLITS = ("train", "valid", "test")

_SUFFIXES = (".jsonl", ".json")
_HUB_SPLITS = {"train": "train[:80%]", "valid": "train[-10%:]", "test": None}
_Result = TypeVar("_Result")


class Source(NamedTuple):
    """A file, or a split of a dataset on the hub."""

    name: str
    rows: Callable[[], Iterator[tuple[str, Any]]]
    """Reads each row anew, after its place."""
    config: Config
    """The config, with this source's own names for the features."""


Sources = dict[str, list[Source]]


def is_local(config: Config) -> bool:
    """Tell a path from a name on the hub."""
    data = config.data
    is_path = Path(data).exists() or not data[:1].isalnum() or data.endswith(_SUFFIXES)
    return is_path and not getattr(config, "hf_dataset", None)


def find_sources(config: Config, splits: Sequence[str]) -> Sources:
    """Give the sources of each of these splits. A single file is the first."""
    found = (_on_disk if is_local(config) else _on_the_hub)(config, list(splits))
    return {split: found.get(split, []) for split in splits}


def require(sources: Sources, split: str, config: Config) -> None:
    """Raise unless the split has a row."""
    if not any(next(source.rows(), None) for source in sources.get(split, [])):
        where = Path(config.data, f"{split}.jsonl")
        named = where if where.parent.is_dir() else f"--data {config.data}"
        raise Error(f"--{split} needs rows in {named}, which is missing or empty.")


def source_of_rows(name: str, rows: Any, config: Config) -> Source:
    """Take rows from Python."""
    return Source(name, partial(_numbered, name, rows), config)


def each_row(sources: list[Source], fn: Callable[[Row], _Result]) -> Iterator[_Result]:
    """Give ``fn(row)`` for each row, and name the place of a bad one."""
    for source in sources:
        first = None
        for place, row in source.rows():
            try:
                if not isinstance(row, dict):
                    raise BadRow(f"a row must be a JSON object, but this is a {type(row).__name__}")
                first = first or row
                yield fn(Row(row, first, source.config))
            except BadRow as fault:
                raise Error(f"{place}: {fault}.") from None


def _on_disk(config: Config, used: list[str]) -> Sources:
    path = Path(config.data)
    if not path.exists():
        raise Error(f"--data {config.data} does not exist. Name a file, or a folder of them.")
    if path.is_dir():
        named = {split: [path / f"{split}{suffix}" for suffix in _SUFFIXES] for split in used}
        files = {split: list(filter(Path.exists, named[split]))[:1] for split in used}
    elif {"train", "test"} <= set(used):
        raise Error("--train with --test needs a folder with train.jsonl and test.jsonl.")
    else:
        files = {used[0]: [path]}
    return {s: [Source(str(f), partial(_read, f), config) for f in files[s]] for s in files}


def _read(path: Path) -> Iterator[tuple[str, Any]]:
    with (
        refusing(f"Cannot read {path} as UTF-8", OSError, UnicodeError),
        path.open(encoding="utf-8-sig") as file,
    ):
        is_first = True
        for number, line in enumerate(file, 1):
            if is_first and line.lstrip().startswith("["):
                yield from _numbered(f"{path}", _loaded(line + file.read(), path, number))
            elif line.strip():
                yield f"{path}, line {number}", _loaded(line.rstrip(), path, number)
                is_first = False


def _loaded(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise Error(
            f"{path}, line {line + error.lineno - 1}: not JSON at column {error.colno} "
            f"({error.msg}). Write one object a line, or one array of objects."
        ) from None


def _numbered(name: str, rows: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def _on_the_hub(config: Config, used: list[str]) -> Sources:
    try:
        from datasets import load_dataset
    except ModuleNotFoundError as error:
        raise Error(
            f"--data {config.data} is no file or folder here. Name one, or for a dataset on the "
            f"hub, run: pip install {error.name}"
        ) from None
    found: Sources = {split: [] for split in used}

    def add(split: str, name: str, rows: Any, features: dict[str, Any]) -> None:
        own = config.model_copy(update={k: v for k, v in features.items() if "_feature" in k})
        found[split].append(Source(name, partial(_numbered, f"{name}, {split}", rows), own))

    entries = getattr(config, "hf_dataset", None) or []
    with refusing("Cannot load the dataset", OSError, ValueError, LookupError, TypeError):
        whole = {} if entries else load_dataset(config.data)
        for split in used:
            if names := sorted(name for name in whole if name.removesuffix("ation") == split):
                add(split, config.data, whole[names[0]], {})
            for entry in entries if isinstance(entries, list) else [entries]:
                if part := entry.get(f"{split}_split", _HUB_SPLITS[split]):
                    rows = load_dataset(entry["path"], split=part, **entry.get("config", {}))
                    add(split, entry["path"], rows, entry)
    return found
