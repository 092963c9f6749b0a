"""``--test``: the loss on the test rows, of the weights that the options mean."""

import datetime
from pathlib import Path
from typing import Any

from ..config import GRPO_OPTIONS, Config
from ..data import Sources, find_sources, require
from ..errors import Error
from ..events import Tested, emit, note
from ..objectives import Objective, make_objective
from ..ranks import today
from ..run import Run, files
from ..run.starting import fitting_its_start
from ..run.writer import add_test_result, saved_state
from .scoring import score

_WHAT_IS_TESTED = {"data", "train_on", "train_mode", "max_seq_length", "mlx_lm_batches"}
_WHAT_IS_TESTED |= set(GRPO_OPTIONS)


def run_to_test(options: dict[str, Any]) -> Run:
    """Open what ``options`` name. Those that are not given are the ones saved with the weights.

    An empty ``adapter_path`` is the base model. ``resume_adapter_file`` is what is tested, unless
    it is where the tested run started, or the reference of preference tuning.
    """
    config = Config(**{name: options.get(name) for name in ("adapter_path", "resume_adapter_file")})
    start, folder = config.resume_adapter_file, Path(config.adapter_path)
    if start and not Path(start).is_file():
        raise Error(f"--resume-adapter-file {start} does not exist. Name a file of adapters.")
    has_run = config.adapter_path and (folder.is_file() or (folder / files.WEIGHTS).exists())
    run = Run.open(folder, **options) if has_run else None
    if start and not (run and _refers_to(run, Path(start))):
        own = {name: x for name, x in options.items() if name != "resume_adapter_file"}
        if Path(start).with_name(files.OPTIONS).exists():
            return Run.open(start, **own)
        config = fitting_its_start(Config(**options))
        return Run(
            config.model_copy(update={"resume_adapter_file": None}),
            Path(start),
            _has_own_data=False,
        )
    if config.adapter_path and not run:
        raise Error(f"{folder} holds no adapters. To test the bare model, pass --adapter-path ''.")
    return run or Run(Config(**options), None, _has_own_data=False)


def _refers_to(run: Run, start: Path) -> bool:
    own = Run.open(run.folder, model=run.config.model).config.resume_adapter_file
    return run.config.train_mode not in ("sft", "orpo", "simpo", "grpo") or (
        own is not None and Path(own).resolve() == start.resolve()
    )


def rows_of_run(run: Run) -> Objective:
    """Tokenize the test rows of a trained run."""
    return _tokenized(run.config, dict([run.held_out("test")]), run.date)


def rows_before_training(config: Config) -> Objective:
    """Tokenize the test rows of a run to come, so that a bad one is refused before it trains."""
    date = today()
    if config.resume:
        saved = saved_state(Path(config.adapter_path))
        config, date = saved.inherited(config), saved.date
    return _tokenized(config, find_sources(config, ("train", "test")), date)


def _tokenized(config: Config, sources: Sources, date: datetime.date) -> Objective:
    require(sources, "test", config)
    objective = make_objective(config, {"test": sources["test"]}, date)
    objective.try_out()
    return objective


def test(run: Run, objective: Objective) -> None:
    """Say which weights are tested, and emit and record their result."""
    is_last = run.weights_file == run.folder / files.WEIGHTS
    note(f"Testing {run.weights_file or f'the base model {run.config.model}'}.")
    if is_last and (best := run.folder / files.BEST / files.WEIGHTS).exists():
        note(f"Those are the last weights. To test the best, pass --adapter-path {best.parent}.")
    means = score(run, objective, "test")
    iteration = max((line["iteration"] for line in run.metrics if is_last), default=0)
    event = Tested(iteration, {f"test_{name}": value for name, value in means.items()})
    if is_last and _is_its_own_test(run):
        add_test_result(run.folder, event)
    emit(event)


def _is_its_own_test(run: Run) -> bool:
    """A test on other rows or targets would mislead among the run's metrics."""
    saved = run.folder / files.OPTIONS
    own = Run.open(run.folder, model=run.config.model).config if saved.exists() else None
    return all(getattr(own, name, None) == getattr(run.config, name) for name in _WHAT_IS_TESTED)
