"""Handing the metrics to TensorBoard, and through mlx-lm's callbacks to wandb and swanlab."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from ..config import Config
from ..errors import Error, refusing
from ..events import Measured, Trained
from .files import TENSORBOARD

Tracker = Callable[[Measured], None]

_NAMES = ("tensorboard", "wandb", "swanlab")


def require_known_trackers(config: Config) -> None:
    """Raise unless each name in ``report_to`` is known."""
    for name in (name for name in config.report_to if name.lower() not in _NAMES):
        raise Error(f"Cannot --report-to {name}: it must be one of {', '.join(_NAMES)}.")


def open_trackers(config: Config, folder: Path, last_kept: int, undo: ExitStack) -> list[Tracker]:
    """Give the trackers of ``config``, which ``undo`` closes."""
    trackers: list[Tracker] = []
    for name in dict.fromkeys(name.lower() for name in config.report_to):
        with refusing(f"Cannot --report-to {name}", ImportError, ValueError):
            if name == "tensorboard":
                trackers.append(_tensorboard(folder / TENSORBOARD, last_kept, undo))
            else:
                trackers.append(_through_mlx_lm(name, config, undo))
    return trackers


def _tensorboard(folder: Path, last_kept: int, undo: ExitStack) -> Tracker:
    from tensorboardX import SummaryWriter

    # A resumed run hides what was logged after its save.
    writer = SummaryWriter(str(folder.absolute()), purge_step=last_kept + 1)
    return partial(_add_scalars, undo.enter_context(closing(writer)))


def _add_scalars(writer: Any, event: Measured) -> None:
    for name, value in event.metrics.items():
        writer.add_scalar(name, value, event.iteration)
    writer.flush()


def _through_mlx_lm(name: str, config: Config, undo: ExitStack) -> Tracker:
    from mlx_lm.tuner import callbacks

    options: Any = config.as_json()
    own = callbacks.get_reporting_callbacks(name, config.project_name, config.adapter_path, options)
    if finish := getattr(getattr(callbacks, name), "finish", None):
        undo.callback(finish)  # Or else the next run of this process would join this one.

    def track(event: Measured) -> None:
        report = own.on_train_loss_report if isinstance(event, Trained) else own.on_val_loss_report
        report({"iteration": event.iteration, **event.metrics})

    return track
