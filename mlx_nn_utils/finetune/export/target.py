"""The place that an export goes to, and getting there with nothing lost and nothing half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from ...training.checkpoints.storage import flush
from ..errors import Error, refusing
from ..run.files import BEST, CHECKPOINT, holds_a_run, is_run_file, take_lock
from .folder import TOKENIZER_FILES

_CONFIGS = ("config.json", "adapter_config.json")
"""The files that make a folder a model or an adapter."""
_OF_A_MODEL = (
    *_CONFIGS,
    *("model*.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"),
    *TOKENIZER_FILES,
)


class Target:
    """A folder or a file that may be written. Making one checks that."""

    def __init__(
        self, to: str | PathLike[str], is_file: bool, overwrite: bool, base: Path, run: Path
    ) -> None:
        self._is_file, self._overwrite = is_file, overwrite
        with refusing(f"Cannot write --to {to}", OSError, RuntimeError, TypeError, ValueError):
            self.path = Path(to).expanduser().resolve()
            self._require_outside(base.resolve(), run.resolve())
            self._require_free()

    @contextmanager
    def draft(self) -> Iterator[Path]:
        """Give an empty, hidden folder on the target's disk. What a killed export left goes."""
        place = self.path if self.path.is_dir() else self.path.parent
        draft = place / f".{self.path.name}.unfinished"
        with refusing(f"Cannot write --to {self.path}", OSError):
            draft.mkdir(parents=True, exist_ok=True)
            lock = os.open(draft, os.O_RDONLY | os.O_NOFOLLOW)
            try:
                take_lock(lock, f"Another export is writing {self.path}. Wait for its end.")
                try:
                    for left in draft.iterdir():
                        shutil.rmtree(left) if left.is_dir() else left.unlink()
                    yield draft
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
            finally:
                os.close(lock)

    def publish(self, finished: Path) -> None:
        """Move a finished file or folder to the target."""
        files = [path for path in finished.rglob("*") if path.is_file()]
        for path in [*files, finished]:
            flush(path)
        self._require_free()  # Minutes have passed.
        if self._is_file or not self.path.exists():
            finished.replace(self.path)
        else:
            self._exchange(finished, files)
        flush(self.path.parent)

    def _exchange(self, draft: Path, files: list[Path]) -> None:
        """Replace the model in a folder, and leave all else there. In between it has no config."""
        for pattern in _OF_A_MODEL:
            for old in self.path.glob(pattern):
                old.unlink()
        for file in sorted(files, key=lambda file: file.name in _CONFIGS):
            (place := self.path / file.relative_to(draft)).parent.mkdir(exist_ok=True)
            file.replace(place)
        flush(self.path)

    def _require_outside(self, base: Path, run: Path) -> None:
        """Compare files and not names, since a Mac's disk ignores case."""
        places = [place for place in (self.path, *self.path.parents) if place.exists()]
        linked = [file.resolve().parent for file in base.glob("*") if file.is_file()]
        is_linked = self.path.exists() and any(map(self.path.samefile, linked))
        if is_linked or any(map(base.samefile, places)):
            raise Error(f"--to {self.path} lies in the base model's folder. Name another place.")
        for place in places:
            inner = self.path.relative_to(place).as_posix().lower()
            is_own = inner == "." or is_run_file(inner) or inner.split("/")[0] in (BEST, CHECKPOINT)
            if is_own and place.is_dir() and (place.samefile(run) or holds_a_run(place)):
                raise Error(
                    f"--to {self.path} belongs to the run in {place}. Name another place, such "
                    f"as {place / 'exported'}{'.gguf' * self._is_file}."
                )

    def _require_free(self) -> None:
        if self._is_file and (self.path.suffix != ".gguf" or self.path.is_dir()):
            raise Error(f"--to {self.path} must name a file that ends in .gguf.")
        if not self._is_file and self.path.suffix == ".gguf":
            raise Error(f"--to {self.path} names a GGUF file. Add --format gguf.")
        if not self._is_file and self.path.exists() and not self.path.is_dir():
            raise Error(f"--to {self.path} is a file, but this format is a folder. Name another.")
        if self.path.exists() and not self._overwrite:
            raise Error(f"{self.path} exists. Name another --to, or pass --overwrite.")
