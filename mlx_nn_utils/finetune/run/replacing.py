"""Putting a new run in the place of an old one.

Note [Replacing a run]
The new run writes into a hidden folder until its first save is whole. That folder's name then says
how far the exchange has come: the old run's files are being removed, or the new ones moved in. Each
stage can be done again, so whoever opens the folder after a kill finishes it, and finds one run.
"""

import shutil
from pathlib import Path

from ...training.checkpoints import storage
from .files import remove_run_files, run_files

WAITING, _REMOVING, _MOVING = ".new", ".new-removing-old", ".new-moving-in"


def replace(folder: Path) -> None:
    """Put the run that waits in ``folder`` in the place of the one there."""
    _rename(folder, WAITING, _REMOVING)
    finish(folder)


def is_unfinished(folder: Path) -> bool:
    """Tell whether an exchange was cut off."""
    return any((folder / name).exists() for name in (_REMOVING, _MOVING))


def finish(folder: Path) -> None:
    """Finish an exchange, if one is under way."""
    if (folder / _REMOVING).exists():
        remove_run_files(folder)
        _rename(folder, _REMOVING, _MOVING)
    if (new := folder / _MOVING).exists():
        for path in run_files(new):
            target = folder / path.relative_to(new)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        storage.flush(folder)
        shutil.rmtree(new)


def _rename(folder: Path, old: str, new: str) -> None:
    (folder / old).replace(folder / new)
    storage.flush(folder)
