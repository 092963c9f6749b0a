"""A folder that holds one save: a JSON file, and the safetensors files that it names.

Note [Replacing a save]
Arrays go to files with new names. Then one rename replaces the JSON file, and only after that are
the old arrays removed. So whenever the process dies, the JSON file names a whole save.
"""

import fcntl
import json
import os
import re
import secrets
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import mlx.core as mx

from ...precision import float64_safe
from .errors import LoadError, NoCheckpointError

FORMAT = 1
INDEX = "saved-run.json"

Arrays = dict[str, mx.array]
Index = dict[str, Any]

OWN_FILE = re.compile(r"(weights|optimizer\d*|saved-run)-[0-9a-f]{16}\.(safetensors|tmp)")
_BLOCK = 2**24


class Draft:
    """A save in the making. Unless its ``with`` block publishes it, it leaves no file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._token = folder, secrets.token_hex(8)
        self._files: dict[str, Any] = {}
        self._paths: list[Path] = []

    def add(self, kind: str, arrays: Arrays) -> None:
        """Write one file of arrays."""
        path = self._new(kind, "safetensors")
        write_arrays(path, {name: _storable(x) for name, x in arrays.items() if x.size})
        facts = {"name": path.name, "bytes": path.stat().st_size, "crc32": _checksum(path)}
        self._files[kind] = facts | {"arrays": listing(arrays)}

    def publish(self, fields: dict[str, Any]) -> None:
        """Put ``fields`` and the files in the place of the folder's save."""
        index = self._new("saved-run", "tmp")
        index.write_text(json.dumps({"format": FORMAT, **fields, "files": self._files}, indent=1))
        flush(index)
        kept, self._paths = self._paths, []
        index.replace(self._folder / INDEX)
        flush(self._folder)
        for path in self._folder.iterdir():
            if OWN_FILE.fullmatch(path.name) and path not in kept:
                path.unlink(missing_ok=True)

    def _new(self, kind: str, suffix: str) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._paths.append(self._folder / f"{kind}-{self._token}.{suffix}")
        return self._paths[-1]

    def __enter__(self) -> "Draft":
        return self

    def __exit__(self, *_: object) -> None:
        for path in self._paths:
            path.unlink(missing_ok=True)


def read_index(folder: Path) -> Index:
    """Give the JSON file's fields."""
    path = folder / INDEX
    if not path.exists():
        raise NoCheckpointError(f"{folder} holds no saved run: it has no {INDEX}.")
    try:
        index: Index = json.loads(path.read_bytes())
        version = index["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"is not a saved run's JSON ({error})") from None
    if version != FORMAT:
        raise LoadError(
            f"{path} has format {version!r}, and this release reads {FORMAT}. Upgrade mlx_nn_utils."
        )
    return index


def read_arrays(folder: Path, file: dict[str, Any]) -> Arrays:
    """Give the unevaluated arrays of one entry in the index's ``files``."""
    path = folder / Path(file["name"]).name
    if not path.exists():
        raise damaged(path, "is missing")
    if (size := path.stat().st_size) != file["bytes"]:
        raise damaged(path, f"has {size} bytes, but was saved with {file['bytes']}")
    if _checksum(path) != file["crc32"]:
        raise damaged(path, "has other bytes than it was saved with")
    stored: Any = mx.load(str(path))
    return {n: _restored(stored.get(n), x) for n, x in blank_arrays(file["arrays"]).items()}


def blank_arrays(listed: dict[str, Any]) -> Arrays:
    """Give unevaluated zeros in place of the arrays of a :func:`listing`."""
    return {
        name: mx.zeros(shape, getattr(mx, dtype.replace("bool", "bool_")), stream=mx.Device(mx.cpu))
        for name, (dtype, shape) in listed.items()
    }


def listing(arrays: Arrays) -> dict[str, Any]:
    """Give the dtype and shape of each array, as the index holds them."""
    return {name: [str(x.dtype).rpartition(".")[2], x.shape] for name, x in arrays.items()}


def damaged(path: Path, symptom: str) -> LoadError:
    """Explain that a save cannot be used."""
    return LoadError(f"{path} {symptom}. Load another save, or copy this one again.")


def write_arrays(path: Path, arrays: Arrays, metadata: dict[str, str] | None = None) -> None:
    """Put a whole safetensors file on the disk, or raise OSError."""
    try:
        mx.save_safetensors(str(path), arrays, metadata)
        is_whole = path.stat().st_size > sum(x.nbytes for x in arrays.values())
        is_whole = is_whole and len(mx.load(str(path))) == len(arrays)
    except RuntimeError as error:
        raise OSError(f"[save] Cannot write {path}. Is the disk full? {error}") from None
    if not is_whole:
        raise OSError(f"[save] Cannot write all of {path}. Is the disk full?")
    flush(path)


@float64_safe
def _storable(array: mx.array) -> mx.array:
    """MLX's safetensors hold neither float64 nor, in the oldest release, an empty array."""
    return (
        array.reshape(array.shape or (1,)).view(mx.uint32) if array.dtype == mx.float64 else array
    )


@float64_safe
def _restored(stored: mx.array | None, like: mx.array) -> mx.array:
    if like.size == 0:
        return like
    if stored is None:
        raise KeyError("an array that it names is not in its file")
    return stored.view(mx.float64).reshape(like.shape) if like.dtype == mx.float64 else stored


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def flush(path: Path) -> None:
    """Wait until a file or folder is on the disk. On macOS, fsync alone does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):
            with suppress(OSError):  # Network file systems have none.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)
