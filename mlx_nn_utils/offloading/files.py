"""A model's safetensors files: lazy reads of their weights, and noticing that one has changed."""

import os
import resource
import weakref
from collections import defaultdict, deque
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .._mlx.bits import checksum
from .._mlx.reads import on_read_stream
from ..errors import ErrorWithReason
from ..state.boundary import Opaque
from .sanitizing import sanitized

WHO = "[offload_inplace]"

_SPARES, _OTHER_FILES = 3, 64
"""The unused reads that are kept of a weight, and the files that others can still open."""

watched: ContextVar["set[WeightFiles] | None"] = ContextVar("watched", default=None)
"""The files that the running step has read from."""


class ChangedFileError(ErrorWithReason, RuntimeError):
    """A file of weights is no longer the one that was verified."""

    wording = WHO + " {}. Put it back, and call offload_inplace again."


class WeightFiles(Opaque):
    """The files in ``folder``, whose weights the model sanitizes as it did at loading.

    Attributes:
        verified: For each weight that is left on disk, a dtype and its checksum in that.
    """

    def __init__(self, folder: str | os.PathLike[str], model: nn.Module) -> None:
        path = Path(folder).expanduser().absolute()
        found = sorted(path.glob("model*.safetensors")) or sorted(path.glob("*.safetensors"))
        self._stamps = {file: _stamp(file) for file in ([path] if path.is_file() else found)}
        if not self._stamps:
            raise FileNotFoundError(
                f"{WHO} {folder} has no safetensors file. Name the folder that the model was "
                "loaded from; for a model on the hub, that is mlx_lm.utils.hf_repo_to_path(name)."
            )
        self.verified: dict[str, tuple[mx.Dtype, str]] = {}
        self._model, self._is_verified = model, False
        self._unused: dict[str, deque[mx.array]] = defaultdict(partial(deque, maxlen=_SPARES))
        try:
            self._load()
        except (RuntimeError, ValueError, LookupError) as error:
            raise ValueError(
                f"{WHO} Cannot read the model's weights from {folder} ({error}). Name the folder "
                "that it was loaded from, with whole files."
            ) from error
        self.layouts = {name: (x.shape, x.dtype) for name, (x,) in self._unused.items()}

    def read(self, name: str, dtype: mx.Dtype) -> mx.array:
        """Give an unevaluated weight that nothing else holds.

        Loading opens each file once more and gives all its weights, so the others are kept.
        """
        if not self._unused[name]:
            self.require_unchanged()
            self._load()
        with on_read_stream():
            return self._unused[name].popleft().astype(dtype)

    def drop_unverified(self) -> None:
        """Keep no more reads that nobody will take. One may be another's, and hold its memory."""
        self._is_verified = True
        self._unused.clear()

    def require_unchanged(self) -> None:
        """Raise if a file has been written to, replaced or removed."""
        if (seen := watched.get()) is not None:
            seen.add(self)
        for file in self._stamps:
            stamp = self._stamps[file]
            if (now := _stamp(file)) != stamp and not self._has_same_weights(stamp, now):
                what = "changed" if now else "removed"
                raise ChangedFileError(
                    f"{file} has been {what} since its weights were left on disk"
                )

    def _has_same_weights(self, stamp: "_Stamp | None", now: "_Stamp | None") -> bool:
        """Tell a chmod from a write that has hidden its time, by reading all once more."""
        if not (stamp and now and stamp.contents == now.contents):
            return False
        before, is_same = self._stamps, False
        self._stamps = {
            file: new if old and (new := _stamp(file)) and new.contents == old.contents else old
            for file, old in before.items()
        }
        try:
            self._unused.clear()
            is_same = all(checksum(self.read(n, t)) == c for n, (t, c) in self.verified.items())
        finally:
            self._stamps = self._stamps if is_same else before
        return is_same

    def _load(self) -> None:
        _allow_open_files(len(self._stamps), self)
        with on_read_stream():
            files: list[Any] = [mx.load(str(file), "safetensors") for file in self._stamps]
            weights = sanitized(self._model, {n: x for file in files for n, x in file.items()})
        for name in self.verified if self._is_verified else weights:
            self._unused[name].append(weights[name])


def require_unchanged_files() -> None:
    """Raise unless all that the running step has read so far came from the verified files."""
    for files in list(watched.get() or ()):
        files.require_unchanged()


def _allow_open_files(count: int, owner: object) -> None:
    """Raise the soft limit, while ``owner`` lives, if so many more files would come near it.

    On macOS it is 256, and a large model has 30 files.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < (needed := min(_open_files() + count + _OTHER_FILES, hard % 2**63)):
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
        weakref.finalize(owner, _lower_file_limit, needed, soft)


def _lower_file_limit(raised: int, before: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == raised:  # Or else somebody else has a use for it.
        resource.setrlimit(resource.RLIMIT_NOFILE, (before, hard))


def _open_files() -> int:
    return len(os.listdir("/dev/fd"))


class _Stamp(NamedTuple):
    contents: tuple[int, int, int]
    """What a write changes, unless the writer sets the time back."""
    status_time: int
    """What any write changes, but so do a chmod, a new link and a Finder tag."""


def _stamp(file: Path) -> _Stamp | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _Stamp((status.st_ino, status.st_size, status.st_mtime_ns), status.st_ctime_ns)
