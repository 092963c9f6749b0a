"""Making one of a run's writes fail."""

import itertools
import os
import shutil
from pathlib import Path

import mlx.core as mx

WRITES = [(mx, "save_safetensors"), (Path, "write_text"), (Path, "replace"), (os, "fsync")]


class Killed(BaseException):
    pass


def failing_at(count, error, patch):
    """Make one write fail. After a kill, nothing is tidied up either."""
    calls = itertools.count()

    def guard(write):
        def guarded(*args, **kwargs):
            if next(calls) != count:
                return write(*args, **kwargs)
            if isinstance(error, Killed):
                patch.setattr(Path, "unlink", lambda *_, **__: None)
                patch.setattr(shutil, "rmtree", lambda *_, **__: None)
            raise error

        return guarded

    for owner, name in WRITES:
        patch.setattr(owner, name, guard(getattr(owner, name)))
