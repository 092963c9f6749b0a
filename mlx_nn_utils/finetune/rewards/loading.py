"""Finding a reward function by its name, without running code that the user has not named.

Note [Trusting a reward]
A folder of adapters names its reward functions, but it may come from a stranger. So a run leaves a
record outside its folder, in the user's own state: this folder was trained with this function of
this file, whose content has this hash. An opened folder keeps only the functions that have such a
record. The others are put between < and >, like callables from Python, and nothing loads those.
"""

import hashlib
import json
import os
import shlex
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import Error
from ..events import note
from .built_in import BUILT_IN

Function = Callable[..., Any]


def load(entries: tuple[Any, ...]) -> list[Function]:
    """Give the function that each entry is or names. A file is run once."""
    files: dict[Path, dict[str, Any]] = {}
    if hidden := [entry for entry in entries if str(entry).startswith("<") and not callable(entry)]:
        raise Error(_name_them_again(hidden[0].strip("<>"), entries))
    return [entry if callable(entry) else _named(entry, files) for entry in entries]


def remember(entries: tuple[Any, ...], folder: Path) -> None:
    """Record that the user trains ``folder`` with these. Without a record, eval only asks."""
    for entry in filter(_is_in_a_file, entries):
        with suppress(OSError, RuntimeError):
            file, record = _file(entry).resolve(), _record(entry, folder)
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_text(json.dumps([str(file), _hash(file)]))


def trusted(entry: str, folder: Path) -> str:
    """Give a folder's entry as one that can be loaded from here, if it has a record."""
    if not _is_in_a_file(entry):
        return entry
    with suppress(OSError, RuntimeError, ValueError):
        file, digest = json.loads(_record(entry, folder).read_bytes())
        if _hash(Path(file)) == digest:
            is_here = _file(entry).resolve() == Path(file)
            return entry if is_here else f"{file}:{entry.rpartition(':')[2]}"
    return f"<{entry}>"


def _named(entry: str, files: dict[Path, dict[str, Any]]) -> Function:
    if entry in BUILT_IN:
        return BUILT_IN[entry]
    file, name = _file(entry), entry.rpartition(":")[2]
    if not _is_in_a_file(entry) or not name:
        raise Error(
            f"The reward function {entry} is unknown. Name {', '.join(BUILT_IN)}, or one of your "
            "own as file.py:function."
        )
    if file not in files:
        files[file] = _run(file, entry)
    if not callable(function := files[file].get(name)):
        raise Error(f"The reward function {entry} is missing: {file} has no function {name}.")
    found: Function = function
    return found


def _name_them_again(entry: str, entries: tuple[Any, ...]) -> str:
    if not _is_in_a_file(entry):
        return (
            f"The reward function {entry} was given in Python. Pass the run's {len(entries)} "
            "function(s) again: as reward_funcs, or as --reward-funcs file.py:function."
        )
    names = shlex.join(str(each).strip("<>") for each in entries)
    return (
        f"The reward function {entry} is not run unasked, since this folder was trained elsewhere, "
        f"or the file has changed. If you trust it, pass --reward-funcs {names}"
    )


def _run(file: Path, entry: str) -> dict[str, Any]:
    """Run a file, which may import those beside it, as a script may."""
    if not file.is_file():
        raise Error(f"The reward function {entry} is missing: there is no file {file}.")
    note(f"Loading the reward functions of {file}")
    if (folder := str(file.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    name = f"rewards_{_hash(file)[:16]}"
    module = sys.modules[name] = ModuleType(name)  # Dataclasses and pickles look for it there.
    module.__file__ = str(file)
    try:
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise Error(f"Cannot load the reward function {entry}: {error!r}") from error
    return vars(module)


def _is_in_a_file(entry: Any) -> bool:
    return isinstance(entry, str) and ":" in entry and not entry.startswith("<")


def _file(entry: str) -> Path:
    return Path(os.path.expanduser(entry.rpartition(":")[0]))


def _hash(file: Path) -> str:
    return hashlib.sha256(file.read_bytes()).hexdigest()


def _record(entry: str, folder: Path) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    name = hashlib.sha256(json.dumps([str(folder.resolve()), entry]).encode()).hexdigest()
    return state / "mlx_nn_utils/rewards" / name
