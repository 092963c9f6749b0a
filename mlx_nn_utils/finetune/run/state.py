"""Where a run stands, and whether a command describes the run that was saved."""

import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from ..config import Config, flag
from ..errors import Error
from ..events import note
from ..fit import Fit, Placement
from ..objectives import Objective

_FREE = {
    *("resume", "overwrite", "resume_adapter_file", "adapter_path", "data", "model"),
    *("iters", "epochs", "patience", "test_batches", "save_every", "steps_per_report"),
    *("report_to", "project_name", "trust_remote_code", "allow_dropping", "dtype"),
    *("memory_budget", "clear_cache_threshold", "grad_checkpoint", "update_in_backward"),
    "shard_state",
}
"""The options that a resumed run may change, or that are compared by their effect."""

RESUME_CURE = (
    "Repeat the first command with --resume added, or start a new run from its weights with "
    "--resume-adapter-file."
)


class TrainState(BaseModel):
    """What a checkpoint holds beside the step's own state."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[2] = 2
    date: datetime.date
    """What chat templates take for today."""
    settings: dict[str, Any]
    """The options that a resumed run must have too."""
    start_file: str | None = None
    """The trained weights that it started from."""
    data: list[int]
    """The checksums of the tokens."""
    predates_adjustments: bool = False
    """Whether those are of rows as they were given, and not as the data package adjusts them."""

    batches_by_prefix: bool = False
    """Whether rows of one prefix are batched together, which changes their order."""
    dropped: tuple[str, ...] = ()
    """The parts of rows that such a run has left out without asking."""

    updates: int = 0
    iteration: int = -1
    """The last batch that was reported on. It may be ahead within an accumulation."""
    tokens: int = 0
    validated: int | None = None
    """The updates before the last validation."""
    best_loss: float | None = None
    """The objective's criterion at its best, negated if higher is better."""
    misses: int = 0
    """The validations since the best."""

    base: int | None = None
    untrained: int | None = None
    """The checksums of the frozen weights, and of the trainable ones at the start."""
    placement: Placement | None = None
    fit: Fit | None = None
    budget: int | None = None
    """Other slices would draw other dropout, so a resumed run keeps its fit with its budget."""
    remembered: dict[str, Any] = {}
    """The objective's."""

    @staticmethod
    def start(config: Config, objective: Objective, date: datetime.date) -> "TrainState":
        """Give the state of a new run."""
        settings = settings_of(config) | {"val_batches": objective.batches_of("valid")}
        data, start_file = objective.checksums(), config.resume_adapter_file
        return TrainState(
            date=date, settings=settings, start_file=start_file, data=data, batches_by_prefix=True
        )

    def inherited(self, config: Config) -> Config:
        """Give ``config`` what a resumed run keeps without being asked."""
        kept: dict[str, Any] = {
            name: True for name in ("mlx_lm_batches", "master_weights") if self.settings[name]
        }
        dtype = self.placement.dtype if self.placement else config.dtype
        if config.dtype not in ("auto", dtype):
            raise _other_run("dtype", f"was {dtype!r}")
        if not config.resume_adapter_file and self.start_file and Path(self.start_file).exists():
            kept["resume_adapter_file"] = self.start_file
        dropping = tuple(dict.fromkeys([*config.allow_dropping, *self.dropped]))
        return config.model_copy(update=kept | {"dtype": dtype, "allow_dropping": dropping})

    def has_dropped(self, name: str) -> bool:
        """Tell whether the run has so far left this part of its rows out, and let it go on so."""
        if is_new := self.predates_adjustments and name not in self.dropped:
            note(f"This run has left {name!r} out of its rows so far, and goes on without it.")
            self.dropped += (name,)
        return is_new

    def require_same_options(self, config: Config) -> None:
        """Raise unless ``config`` is that of this run, as far as that shows without the rows."""
        defaults = settings_of(Config())
        for name, value in settings_of(config).items():
            if name != "val_batches" and (was := self.settings.get(name, defaults[name])) != value:
                raise _other_run(name, f"was {was!r}")

    def go_on(self, config: Config, objective: Objective) -> None:
        """Raise unless the rows and the batches of ``objective`` are those of this run."""
        now = TrainState.start(config, objective, self.date)
        if (was := self.settings["val_batches"]) != now.settings["val_batches"]:
            raise _other_run("val_batches", f"was {was!r}")
        if now.data != self.data:
            is_adjusted = any(dataset.adjustments for dataset in objective.sets.values())
            if not (self.predates_adjustments and is_adjusted):
                raise _other_run("data", "has other tokens")
            note("Some rows give other tokens than when this run was saved. --dry-run lists them.")
        self.data, self.predates_adjustments = now.data, False
        self.start_file = now.start_file or self.start_file
        if objective.iterations < (done := self.updates * config.grad_accumulation_steps):
            asked = "--epochs makes --iters" if config.epochs else "--iters is"
            raise Error(
                f"Cannot --resume: {asked} {objective.iterations}, but the saved run has done "
                f"{done}. Raise it, or take a numbered copy of the adapters."
            )
        if done < objective.iterations:  # The last batch brings an update, however small.
            self.iteration = min(self.iteration, objective.iterations - 1)


def settings_of(config: Config) -> dict[str, Any]:
    """Give the options that decide a run's result."""
    settings = {name: value for name, value in config.as_json().items() if name not in _FREE}
    # A name says little of a callable, and a mended one may have another.
    functions = ["<Python>" if x.startswith("<") else x for x in settings["reward_funcs"]]
    return settings | {"reward_funcs": functions}


def _other_run(name: str, change: str) -> Error:
    return Error(f"Cannot --resume: in the saved run, {flag(name)} {change}. {RESUME_CURE}")
