"""A model's safetensors files: lazy reads of their weights, and noticing that one has changed."""

import resource
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import mlx.core as mx

from ..state.boundary import Opaque

WHO = "[offload_inplace]"

_SPARES, _OPEN_FILES = 3, 32
"""The unused reads that are kept of a weight, and how often lazy reads may hold a file open."""

watched: ContextVar["set[WeightFiles] | None"] = ContextVar("watched", default=None)
"""The files that the running step has read from."""


class ChangedFileError(RuntimeError):
    """A file of weights is no longer the one that was verified."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{WHO} {self.reason}. Put it back, and call offload_inplace again."


class WeightFiles(Opaque):
    """The files in ``folder``, whose weights go through ``sanitize`` as they did at loading."""

    def __init__(self, folder: str | PathLike[str], sanitize: Callable[[Any], Any] | None) -> None:
        path = Path(folder).expanduser().absolute()
        found = sorted(path.glob("model*.safetensors")) or sorted(path.glob("*.safetensors"))
        self._stamps = {file: _stamp(file) for file in ([path] if path.is_file() else found)}
        if not self._stamps:
            raise FileNotFoundError(
                f"{WHO} {folder} has no safetensors file. Name the folder that the model was "
                "loaded from; for a model on the hub, that is mlx_lm.utils.hf_repo_to_path(name)."
            )
        self._sanitize = sanitize
        self._unused: dict[str, deque[mx.array]] = defaultdict(partial(deque, maxlen=_SPARES))
        try:
            _allow_open_files(_OPEN_FILES * len(self._stamps))
            self._load()
        except (RuntimeError, ValueError, LookupError) as error:
            raise ValueError(
                f"{WHO} Cannot read the model's weights from {folder} ({error}). Name the folder "
                "that it was loaded from, with whole files."
            ) from error
        self.layouts = {name: (x.shape, x.dtype) for name, (x,) in self._unused.items()}

    def read(self, name: str) -> mx.array:
        """Give an unevaluated weight that nothing else holds.

        Loading opens each file once more and gives all its weights, so the others are kept.
        """
        if not self._unused[name]:
            self.require_unchanged()
            self._load()
        return self._unused[name].popleft()

    def require_unchanged(self) -> None:
        """Raise if a file has been written to, replaced or removed."""
        if (seen := watched.get()) is not None:
            seen.add(self)
        for file, stamp in self._stamps.items():
            if (now := _stamp(file)) != stamp:
                what = "changed" if now else "removed"
                raise ChangedFileError(
                    f"{file} has been {what} since its weights were left on disk"
                )

    def _load(self) -> None:
        files: list[Any] = [mx.load(str(file), "safetensors") for file in self._stamps]
        weights = {name: x for file in files for name, x in file.items()}
        for name, x in dict(self._sanitize(weights) if self._sanitize else weights).items():
            self._unused[name].append(x)


def require_unchanged_files() -> None:
    """Raise unless all that the running step has read so far came from the verified files."""
    for files in list(watched.get() or ()):
        files.require_unchanged()


def _allow_open_files(count: int) -> None:
    """Raise the soft limit if need be. On macOS it is 256, and a large model has 30 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count + 128:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(count + 128, hard % 2**63), hard))


def _stamp(file: Path) -> tuple[int, ...] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
