"""Writing a run's folder: the files that mlx-lm reads, the checkpoint, and the metrics."""

import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ...training.checkpoints import storage
from ...training.checkpoints.errors import LoadError, NoCheckpointError
from ...training.step import TrainStep
from ..config import Config
from ..errors import Error, refusing
from ..events import Event, Measured, Sampled
from ..model.adapters import Weights
from ..ranks import on_first_rank
from ..rewards.loading import remember
from . import files, metrics, migrations, replacing
from .curves import draw
from .state import TrainState
from .trackers import open_trackers

_CURE = "The last whole save stays. Make room, and add --resume to go on from it."


class RunWriter:
    """Holds a run's folder for the length of a ``with`` block. Every rank makes the same calls."""

    def __init__(self, config: Config) -> None:
        self._config, self.folder = config, Path(config.adapter_path)
        self._live, self._undo = self.folder, ExitStack()
        self._trackers: list[Callable[[Measured], None]] = []

    def __enter__(self) -> "RunWriter":
        with ExitStack() as on_failure:
            on_failure.callback(self._undo.close)
            if self._claim():  # See Note [Replacing a run].
                self._live = self.folder / replacing.WAITING
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @on_first_rank
    def begin(self, last_kept: int) -> None:
        """Open the trackers, and keep the metrics up to the iteration that the run goes on from."""
        with self._writing():
            if not self._config.resume:
                files.remove_run_files(self._live)
            self._live.mkdir(exist_ok=True)
            self._trackers = open_trackers(self._config, self._live, last_kept, self._undo)
            metrics.truncate(self._live / files.METRICS, last_kept)
            if (samples := self._live / files.COMPLETIONS).exists():
                metrics.truncate(samples, last_kept)
        remember(self._config.reward_funcs, self.folder)

    def record(self, event: Event) -> None:
        """Give what was measured to the metrics file and to the trackers."""
        if isinstance(event, Measured):
            self._record(event)
        elif isinstance(event, Sampled):
            self._record_samples(event)

    def save_checkpoint(self, step: TrainStep, state: TrainState) -> None:
        """Save what --resume needs."""
        with self._writing():
            step.save(self._live / files.CHECKPOINT, state.model_dump(mode="json"))

    def save_adapters(self, weights: Weights, options: dict[str, Any], number: int | None) -> None:
        """End a save with the files that mlx-lm reads, and a copy under ``number``."""
        names = [files.WEIGHTS, *[f"{number or 0:07d}_{files.WEIGHTS}"] * bool(number)]
        self._write(".", names, weights, options)
        self._publish()
        self._live = self.folder

    def save_best(self, weights: Weights, options: dict[str, Any]) -> None:
        """Save the files that mlx-lm reads as the best."""
        self._write(files.BEST, [files.WEIGHTS], weights, options)

    @on_first_rank
    def _claim(self) -> bool:
        """Lock the folder, and tell whether it holds a run that this one will replace."""
        config, folder = self._config, self.folder
        with refusing(f"Cannot write to --adapter-path {folder}", OSError):
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            self._undo.enter_context(files.locked(folder))
            if is_new:
                self._undo.callback(files.remove_if_empty, folder)
            tempfile.TemporaryFile(dir=folder).close()
            replacing.finish(folder)
            is_replacing = not config.resume and files.holds_a_run(folder)
            if is_replacing:
                self._require_replaceable()
            self._discard_waiting()
            self._undo.callback(self._discard_waiting)
        return is_replacing

    def _require_replaceable(self) -> None:
        config, start = self._config, self._config.resume_adapter_file
        if not config.overwrite:
            raise Error(
                f"{self.folder} already holds adapters or a run. Add --resume to go on with it, or "
                "--overwrite to replace it, or pass another --adapter-path."
            )
        own = (path for path in files.run_files(self.folder) if path.exists())
        if start and Path(start).exists() and any(map(Path(start).samefile, own)):
            raise Error(
                f"--overwrite would remove {start}, which this run starts from. Pass another "
                "--adapter-path."
            )

    def _discard_waiting(self) -> None:
        shutil.rmtree(self.folder / replacing.WAITING, ignore_errors=True)

    @on_first_rank
    def _record(self, event: Measured) -> None:
        with self._writing():
            metrics.append(self._live / files.METRICS, event)
        for tracker in self._trackers:
            tracker(event)

    @on_first_rank
    def _record_samples(self, event: Sampled) -> None:
        with self._writing():
            metrics.append_samples(self._live / files.COMPLETIONS, event)

    @on_first_rank
    def _write(self, place: str, names: list[str], weights: Weights, options: Any) -> None:
        text = json.dumps(options, indent=4, sort_keys=True)
        writers: dict[str, Any] = {files.OPTIONS: lambda path: path.write_text(text)}
        writers |= dict.fromkeys(names, partial(storage.write_arrays, arrays=weights))
        if place != files.BEST:
            picture = draw(metrics.read(self._live / files.METRICS))
            writers[files.CURVES] = lambda path: path.write_text(picture)
        with self._writing():
            files.write_whole(self._live / place, writers)

    @on_first_rank
    def _publish(self) -> None:
        if self._live != self.folder:
            with self._writing():
                replacing.replace(self.folder)

    def _writing(self) -> AbstractContextManager[None]:
        return refusing(f"Cannot save to {self.folder}", OSError, RuntimeError, cure=_CURE)


def saved_state(folder: Path) -> TrainState:
    """Give the state of the checkpoint in ``folder``, in today's format, on every rank."""
    problem = f"Cannot --resume: {folder / files.CHECKPOINT} is not from this command, or damaged"
    extra = _saved_extra(folder)
    with refusing(problem, AttributeError, LookupError, TypeError, ValueError):
        return migrations.state_of(extra)


@on_first_rank
def _saved_extra(folder: Path) -> Any:
    try:
        return storage.read_index(folder / files.CHECKPOINT).get("extra")
    except NoCheckpointError:
        cure = "Leave --resume out to start from the beginning."
        if (start := folder / files.WEIGHTS).exists():
            cure = f"Start a new run in another folder, with --resume-adapter-file {start}."
        raise Error(f"Cannot --resume: {folder} holds no saved run. {cure}") from None
    except LoadError as error:
        raise Error(f"Cannot --resume: {error.reason}") from None


@on_first_rank
def add_test_result(folder: Path, event: Measured) -> None:
    """Add a line to a finished run's metrics, unless the folder is in use or only for reading."""
    file = folder / files.METRICS
    with suppress(Error, OSError), files.locked(folder):
        if file.exists() and not file.is_symlink():
            metrics.append(file, event)
