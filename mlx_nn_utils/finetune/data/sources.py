"""Finding the data of each split, and going through its rows."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .. import events
from ..config import Config
from ..errors import Error, refusing
from . import files
from .forms.columns import Spelling
from .rows import BadRow, Features, Row, is_blank, is_nan

SPLITS = ("train", "valid", "test")

_NAMES = {"train": ("train",), "valid": ("valid", "validation", "val", "dev"), "test": ("test",)}
_HUB_SPLITS = {"train": "train[:80%]", "valid": "train[-10%:]", "test": None}
_SHARD = re.compile(r"-\d+-of-(\d+)(-\w+)?$")
_Result = TypeVar("_Result")


class Source(NamedTuple):
    """A file, a split of a dataset on the hub, or rows from Python."""

    name: str
    rows: Callable[[], files.Placed]
    """Reads each row anew, after its place."""
    config: Config
    """The options, with this source's own names for the features."""
    adjustment: str | None = None
    """What holds for each row."""
    is_arrow: bool = False


Sources = dict[str, list[Source]]


def is_local(config: Config) -> bool:
    """Tell a path from a name on the hub."""
    data = config.data
    is_path = not data[:1].isalnum() or data.lower().endswith(files.SUFFIXES)
    with refusing(f"Cannot read --data {data}", OSError):
        return (is_path or Path(data).exists()) and not config.hf_dataset


def find_sources(config: Config, splits: Sequence[str]) -> Sources:
    """Give the sources of each of these splits. A single file is the first."""
    found = (_on_disk if is_local(config) else _on_the_hub)(config, splits)
    return {split: found.get(split, []) for split in splits}


def require(sources: Sources, split: str, config: Config) -> None:
    """Raise unless the split has a row."""
    own = sources.get(split, [])
    if any(not _is_empty(row) for source in own for _, row in source.rows()):
        return
    if own:
        raise Error(f"--{split} needs rows in {own[0].name}, which is missing or empty.")
    if not is_local(config):
        raise Error(f"--{split} needs rows, but the dataset has no split {split!r}.")
    if (folder := Path(config.data)).is_dir():
        raise Error(
            f"--{split} needs rows in {folder / split}.jsonl, which is missing or empty. "
            f"It may also end in {', '.join(files.SUFFIXES[1:])}.{_files_found(folder)}"
        )
    raise Error(f"--train with --{split} needs a folder with train.jsonl and {split}.jsonl.")


def _files_found(folder: Path) -> str:
    """Show what a folder and those in it have, since a clone of a dataset has other names."""
    paths = sorted(folder.glob("*")) + sorted(folder.glob("[!.]*/*"))
    found = [str(p.relative_to(folder)) for p in paths if p.suffix.lower() in files.SUFFIXES]
    shown = ", ".join(found[:12] + ["..."] * (len(found) > 12))
    cure = "Rename the right ones, or give --data one file or the folder that holds them"
    return f" The folder has {shown}. {cure}." if found else ""


def source_of_rows(name: str, rows: Iterable[Any], config: Config) -> Source:
    """Take rows from Python. Those of an iterator are kept, since it gives them only once."""
    is_arrow = hasattr(rows, "features")
    if isinstance(rows, (str, bytes, dict)) or not hasattr(rows, "__iter__"):
        raise Error(f"{name} must be rows, such as a list of dicts, not a {type(rows).__name__}.")
    kept = list(rows) if isinstance(rows, Iterator) else rows
    return Source(name, partial(files.numbered, name, kept, is_arrow), config, None, is_arrow)


def each_row(
    sources: Sequence[Source], fn: Callable[[Row], _Result], skipped: Counter[str] | None = None
) -> Iterator[_Result]:
    """Give ``fn(row)`` for each row, and name a bad one's place. Empty ones are ``skipped``."""
    for source in sources:
        first, features = None, Features.of(source.config)
        spelling = Spelling(features)
        for place, given in source.rows():
            try:
                if not isinstance(given, dict):
                    kind = type(given).__name__
                    raise BadRow(f"a row must be a JSON object, but this is a {kind}")
                if float in map(type, given.values()):
                    given = {key: None if is_nan(x) else x for key, x in given.items()}
                if _is_empty(given):
                    if skipped is not None:
                        skipped["are empty, and are skipped"] += 1
                    continue
                values = spelling.usual(given)
                row = Row(values, first := first or values, source.config, features)
                if values is not given:
                    row.adjustments.add("have a column's name in another spelling")
                if source.adjustment:
                    row.adjustments.add(source.adjustment)
                result = fn(row)
                if source.is_arrow and _has_tools(values):
                    row.adjustments.add("have tools or calls whose null keys, if any, are left out")
            except BadRow as fault:
                hint = f" {files.AS_RECORDS}." * _is_table(given)
                fault.args = (f"{place}: {fault}.{hint}",)
                raise
            yield result


def _is_empty(row: Any) -> bool:
    """Tell a row that a table has left blank. One column that is null is a fault instead."""
    return isinstance(row, dict) and len(row) != 1 and all(map(is_blank, row.values()))


def _is_table(row: Any) -> bool:
    """Tell what pandas' other ways to write JSON give in place of a row."""
    if not isinstance(row, dict):
        return isinstance(row, list)
    is_split = "data" in row and ("columns" in row or "schema" in row)
    are_maps = (isinstance(x, dict) and x.keys().isdisjoint(("role", "from")) for x in row.values())
    return is_split or all(are_maps)


def _has_tools(values: dict[str, Any]) -> bool:
    turns = (turn for value in values.values() if isinstance(value, list) for turn in value)
    keys = {"tool_calls", "function_call", "tools"}
    has_own = bool(values.get("tools") or values.get("functions"))
    return has_own or any(isinstance(t, dict) and keys & t.keys() for t in turns)


def _on_disk(config: Config, splits: Sequence[str]) -> Sources:
    path = Path(config.data)
    if not path.exists():
        raise Error(f"--data {config.data} does not exist. Name a file, or a folder of them.")
    if not path.is_dir():
        return {split: [_of_file(path, config)] for split in splits[:1]}
    with refusing(f"Cannot read --data {path}", OSError):
        present = sorted(file for file in path.iterdir() if not file.is_dir())
    return {split: _of_split(split, present, config) for split in splits}


def _of_split(split: str, present: list[Path], config: Config) -> list[Source]:
    """Take the first name and suffix that is there: one file, or all of its numbered shards."""
    groups: dict[tuple[int, bool, int], list[Path]] = {}
    for file in present:
        name, suffix = _SHARD.sub("", file.stem.lower()), file.suffix.lower()
        if name in _NAMES[split] and suffix in files.SUFFIXES:
            rank = _NAMES[split].index(name), name != file.stem, files.SUFFIXES.index(suffix)
            groups.setdefault(rank, []).append(file)
    chosen, *others = [groups[rank] for rank in sorted(groups)] or [[]]
    if others:
        events.note(f"The {split} set is {chosen[0]}, and not {others[0][0].name} beside it.")
    for file in chosen:
        if (shard := _SHARD.search(file.stem.lower())) and int(shard[1]) != len(chosen):
            raise Error(
                f"{file} is one of {int(shard[1])} shards, but the folder has {len(chosen)}: "
                f"{', '.join(each.name for each in chosen[:12])}. Put each shard there once; or, "
                "to train on these alone, number them anew."
            )
    sources = [_of_file(file, config) for file in chosen]
    if split == "valid" and chosen and chosen[0].name not in ("valid.jsonl", "valid.json"):
        return [each._replace(adjustment=f"come from {Path(each.name).name}") for each in sources]
    return sources


def _of_file(path: Path, config: Config) -> Source:
    is_arrow = path.suffix.lower() == ".parquet"
    return Source(str(path), partial(files.read, path), config, None, is_arrow)


def _on_the_hub(config: Config, splits: Sequence[str]) -> Sources:
    try:
        from datasets import load_dataset
    except ModuleNotFoundError as error:
        raise Error(
            f"--data {config.data} is no file or folder here. Name one, or for a dataset on the "
            f"hub, run: pip install {error.name}"
        ) from None
    entries = config.hf_dataset or []
    entries = entries if isinstance(entries, (list, tuple)) else [entries]
    if not all(isinstance(entry, dict) and "path" in entry for entry in entries):
        raise Error("hf_dataset must be a mapping with a path, or a list of those.")
    found: Sources = {split: [] for split in splits}
    # The library passes on the errors of Arrow, of HTTP and of each format, with no common base.
    with refusing(f"Cannot load the dataset {'' if entries else config.data}".strip(), Exception):
        whole = {} if entries else load_dataset(config.data)
        for split in splits:
            for name in [name for name in _NAMES[split] if name in whole][:1]:
                source = _of_dataset(f"{config.data}, {name}", whole[name], config)
                adjustment = f"come from {name}" * (name in ("val", "dev"))
                found[split].append(source._replace(adjustment=adjustment))
            for entry in entries:
                if part := entry.get(f"{split}_split", _HUB_SPLITS[split]):
                    rows = load_dataset(entry["path"], split=part, **entry.get("config", {}))
                    names = {key: x for key, x in entry.items() if key.endswith("_feature")}
                    own = config.model_copy(update=names)
                    found[split].append(_of_dataset(f"{entry['path']}, {split}", rows, own))
    return found


def _of_dataset(name: str, dataset: Any, config: Config) -> Source:
    def rows() -> files.Placed:
        with refusing(f"Cannot read the dataset {name}", Exception):
            yield from files.numbered(name, dataset, is_arrow=True)

    return Source(name, rows, config, None, True)
