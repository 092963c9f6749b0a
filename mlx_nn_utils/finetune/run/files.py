"""The names of a run's files, the folder's lock, and the one way to write a file safely."""

import fcntl
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...training.checkpoints import storage
from ..errors import Error

WEIGHTS, OPTIONS = "adapters.safetensors", "adapter_config.json"
METRICS, CURVES, COMPLETIONS = "metrics.jsonl", "metrics.svg", "completions.jsonl"
BEST, CHECKPOINT, TENSORBOARD = "best", "run", "tensorboard"

_PARTIAL = ".staging"
_RUN_FILE = re.compile(
    rf"""(best/)?(adapters\.safetensors | adapter_config\.json | \.staging/[^/]+)
    | \d{{7}}_adapters\.safetensors | metrics\.(jsonl|svg) | completions\.jsonl
    | run/(saved-run\.json | {storage.OWN_FILE.pattern})
    | tensorboard/events\.out\.tfevents\.[^/]+""",
    re.VERBOSE,
)
_SUBFOLDERS = f"{BEST}/{_PARTIAL}", _PARTIAL, BEST, CHECKPOINT, TENSORBOARD


def is_run_file(relative: str | Path) -> bool:
    """Tell whether a run writes a file at this path within its folder."""
    return bool(_RUN_FILE.fullmatch(Path(relative).as_posix()))


def run_files(folder: Path) -> list[Path]:
    """List the files in ``folder`` that a run has written, and none of the user's own."""
    found = [path for name in (".", *_SUBFOLDERS) for path in (folder / name).glob("*")]
    return sorted(path for path in found if is_run_file(path.relative_to(folder)))


def holds_a_run(folder: Path) -> bool:
    """Tell whether ``folder`` has trained weights or a checkpoint, and not just logs."""
    files = (path for path in run_files(folder) if path.parent.name != _PARTIAL)
    return any(path.name.endswith((WEIGHTS, storage.INDEX)) for path in files)


def remove_run_files(folder: Path) -> None:
    """Remove what a run has written, and the subfolders that this leaves empty."""
    for path in run_files(folder):
        path.unlink()
    for name in _SUBFOLDERS:
        remove_if_empty(folder / name)


def remove_if_empty(folder: Path) -> None:
    """Remove a folder that holds nothing."""
    with suppress(OSError):
        folder.rmdir()


def write_whole(folder: Path, writers: dict[str, Callable[[Path], object]]) -> None:
    """Have each writer fill a file beside its place, and rename them once all are on the disk."""
    partial = folder / _PARTIAL
    partial.mkdir(parents=True, exist_ok=True)
    try:
        for name, write in writers.items():
            write(partial / name)
            storage.flush(partial / name)
        for name in writers:
            (partial / name).replace(folder / name)
        storage.flush(folder)
    finally:
        for path in partial.iterdir():
            path.unlink()
        remove_if_empty(partial)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold a run's folder for the length of the block."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        cure = "Wait for its end, or pass another --adapter-path."
        take_lock(descriptor, f"Another run is using {folder}. {cure}")
        yield
    finally:
        os.close(descriptor)


def take_lock(descriptor: int, refusal: str) -> None:
    """Lock an open folder itself, so that no file is needed, and a process that dies lets go."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise Error(refusal) from None
    except OSError:  # Some network file systems have no locks.
        pass
