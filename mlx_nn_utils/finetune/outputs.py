"""The folder of adapters: the files that mlx-lm reads, the run to resume, and the metrics."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from mlx_lm.cli_ui import rprint

from ..distributed.replicas import Replicas
from ..training.checkpoints import storage
from ..training.step import TrainStep
from .errors import refusing
from .options import Options

Progress = dict[str, Any]
"""What is saved beside the step's own state."""

_METRICS, _BEST, _WAITING = "metrics.jsonl", "best", ".new"
_CURE = "The last whole save stays. Make room, and add --resume to go on from it."


class Outputs:
    """Writes on the first rank. Every rank must make the same calls.

    Another run that is in the folder stays whole until this one's first save. Till then, this one's
    metrics and best adapters wait in a hidden folder.
    """

    def __init__(self, options: Options) -> None:
        self._options, self._folder = options, Path(options.adapter_path)
        with refusing(f"Cannot write to --adapter-path {options.adapter_path}", OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        self._live = self._folder
        others = run_folder(options), self._folder / _METRICS, self._folder / _BEST
        if not options.resume and any(path.exists() for path in others):
            self._live = self._folder / _WAITING
            rprint(
                f"Warning: the first save will replace the run in {options.adapter_path}. To go on "
                "with that one, stop now and add --resume."
            )

    def begin(self, saved_at: int) -> None:
        """Keep the metrics up to the iteration of the save that this run goes on from."""
        with self._writing() as is_first:
            if is_first:
                shutil.rmtree(self._folder / _WAITING, ignore_errors=True)
                self._live.mkdir(exist_ok=True)
                with (self._live / _METRICS).open("a+b") as file:
                    file.seek(0)
                    file.truncate(sum(len(line) for line in file if _is_before(line, saved_at)))

    def record(self, metrics: dict[str, Any]) -> None:
        """Add a line to the metrics. JSON has no NaN, so that is null."""
        finite = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        with self._writing() as is_first:
            if is_first:
                with (self._live / _METRICS).open("a", encoding="utf-8") as file:
                    print(json.dumps(finite), file=file)

    def keep_best(self, model: Any) -> None:
        """Write the present adapters as the best."""
        with self._writing() as is_first:
            if is_first:
                self._write_adapters(self._live / _BEST, model, [""])

    def save(self, step: TrainStep, model: Any, progress: Progress, number: int | None) -> None:
        """Save the run, and then the files that mlx-lm reads, which --resume can write again."""
        with self._writing() as is_first:
            if is_first and self._live != self._folder:
                shutil.rmtree(self._folder / _BEST, ignore_errors=True)
                for path in list(self._live.iterdir()):
                    path.replace(self._folder / path.name)
                self._live.rmdir()
        self._live = self._folder
        with refusing(f"Cannot save to {self._folder}", OSError, RuntimeError, cure=_CURE):
            step.save(run_folder(self._options), progress)
        with self._writing() as is_first:
            if is_first:
                self._write_adapters(
                    self._folder, model, ["", f"{number:07d}_"] if number else [""]
                )

    @contextmanager
    def _writing(self) -> Iterator[bool]:
        problem = f"Cannot save to {self._folder}"
        with refusing(problem, OSError, RuntimeError, cure=_CURE), all_ranks().sync("save"):
            yield mx.distributed.init().rank() == 0

    def _write_adapters(self, folder: Path, model: Any, prefixes: list[str]) -> None:
        """Write whole files beside the old ones, and then rename them."""
        staging, weights = folder / ".staging", dict(tree_flatten(model.trainable_parameters()))
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            for prefix in prefixes:
                storage.write_arrays(staging / f"{prefix}adapters.safetensors", weights)
            config, settings = staging / "adapter_config.json", vars(self._options)
            config.write_text(json.dumps(settings, indent=4, sort_keys=True, default=str))
            storage.flush(config)
            for file in sorted(staging.iterdir()):
                file.replace(folder / file.name)
            storage.flush(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _is_before(line: bytes, iteration: int) -> bool:
    with suppress(ValueError, LookupError, TypeError):  # A kill may have cut the last line short.
        return line.endswith(b"\n") and bool(json.loads(line)["iteration"] <= iteration)
    return False


def run_folder(options: Options) -> Path:
    """Give the place of the saved run."""
    return Path(options.adapter_path, "run")


def all_ranks() -> Replicas:
    """Give what syncs all ranks."""
    return Replicas(nn.Module(), None, "[lora]")
