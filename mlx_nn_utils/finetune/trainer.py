"""The order of a run: all that can be refused comes before the weights are read."""

import datetime
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.utils import get_total_parameters

from .. import trees
from ..training.checkpoints.errors import LoadError, OtherBaseError
from .config import Config, with_reward_funcs
from .data import Sources, WouldDrop, find_sources, require, source_of_rows
from .errors import Error
from .events import Callback, Planned, emit, listening, note
from .fit import Training, budget_of, fit_sampling, fit_training
from .loop import Loop
from .model import adapters, pretrained
from .model.vocabulary import require_known_tokens
from .objectives import Objective, Rollouts, make_objective
from .optimizers import check_schedule, make_optimizer
from .ranks import rank_count, today
from .run import Run, RunWriter, TrainState, files
from .run.run import RowDicts
from .run.starting import fitting_its_start
from .run.state import RESUME_CURE
from .run.trackers import require_known_trackers
from .run.writer import saved_state
from .runtime import running


def train(
    config: Config,
    train: RowDicts | None = None,
    valid: RowDicts | None = None,
    reward_funcs: Iterable[Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> Run:
    """Fine-tune, and save into ``config.adapter_path``. It gives the command's adapters.

    Args:
        config: The options.
        train: Rows as dicts, in any iterable, such as a ``datasets.Dataset``. They take the place
            of ``config.data``.
        valid: The validation rows, likewise.
        reward_funcs: For ``grpo``: functions as TRL takes them, or their names as in the config.
            They take the place of ``config.reward_funcs``.
        callbacks: Each is called with each event, on every rank.

    Raises:
        Error: If something cannot be done. The message names the cause and the cure.
        KeyboardInterrupt: After Ctrl-C, SIGTERM or SIGHUP, once the run is saved.
    """
    if not isinstance(config, Config):
        raise Error(f"config must be a finetune.Config, but is a {type(config).__name__}.")
    if reward_funcs and config.train_mode != "grpo":
        raise Error(f"train_mode {config.train_mode} takes no reward_funcs. Leave them out.")
    config = with_reward_funcs(config, reward_funcs)
    if train is None and valid is not None:
        raise Error("valid takes the place of config.data together with train. Pass both.")
    rows: Sources = {}
    if train is not None:
        rows["train"] = [source_of_rows("train", train, config)]
        rows["valid"] = [] if valid is None else [source_of_rows("valid", valid, config)]
        config = config.model_copy(update={"data": "", "hf_dataset": None})
    with running(config, callbacks), RunWriter(config) as writer:
        job = prepare(config, rows)
        with listening([writer.record]):
            Loop(job.config, job.objective, job.state, _set_up(job), writer).run()
    config = job.config.model_copy(update={"resume_adapter_file": job.state.start_file})
    return Run(config, writer.folder / files.WEIGHTS, job.state.date, rows)


class Job(NamedTuple):
    """A run before its weights are read. Its ``config`` has what it inherits from earlier ones."""

    config: Config
    objective: Objective
    state: TrainState


def prepare(config: Config, rows: Sources) -> Job:
    """Check the options, tokenize the rows, and compare both with the run that is resumed."""
    if config.batch_size % rank_count():
        raise Error(
            f"--batch-size {config.batch_size} must be a multiple of the {rank_count()} ranks."
        )
    make_optimizer(config)
    require_known_trackers(config)
    saved = saved_state(Path(config.adapter_path)) if config.resume else None
    if saved:
        scale = saved.settings["lora_parameters"]["scale"]
        config = fitting_its_start(saved.inherited(config), scale)
        saved.require_same_options(config)
    else:
        config = fitting_its_start(config)
    date = saved.date if saved else today()
    objective = _tokenized(config, rows, date, saved)
    objective.batches_by_prefix = not saved or saved.batches_by_prefix
    objective.try_out()
    if not objective.held_out("valid"):
        if config.keep_best or config.patience:
            raise Error(
                "--keep-best and --patience need validation. Put valid.jsonl into --data, or in "
                "Python pass valid."
            )
        if not len(objective.sets["valid"]):
            note("There is no validation set (valid.jsonl), so overfitting will not show.")
    check_schedule(config, objective.iterations)
    if not saved:
        return Job(config, objective, TrainState.start(config, objective, date))
    saved.go_on(config, objective)
    return Job(saved.inherited(config), objective, saved)


def _tokenized(
    config: Config, rows: Sources, date: datetime.date, saved: TrainState | None
) -> Objective:
    sources = rows or find_sources(config, ("train", "valid"))
    require(sources, "train", config)
    try:
        return make_objective(config, sources, date)
    except WouldDrop as error:
        if not (saved and saved.has_dropped(error.name)):
            raise
        return _tokenized(saved.inherited(config), rows, date, saved)


def model_to_train(job: Job, load: Any = pretrained.load_lazily) -> Any:
    """Give the model with what it trains, and with its weights not yet read."""
    model = adapters.for_training(load(job.config.model, job.config.trust_remote_code), job.config)
    return job.objective.set_mode(model)


def _set_up(job: Job) -> Training:
    """Read the weights, fit the step into the budget, and put a resumed run in place."""
    config, objective, state = job
    note(f"Loading {config.model}")
    mx.reset_peak_memory()
    _describe(model_to_train(job), objective)
    budget, kept = budget_of(config), None
    if state.budget == budget and state.placement and state.fit:
        kept = state.placement, state.fit
    load = partial(model_to_train, job)
    if isinstance(objective, Rollouts):
        training = fit_sampling(load, objective, config, kept)
    else:
        training = fit_training(load, objective, config, kept)
    if config.dtype == "auto" and training.placement.dtype == "float32":
        note("Computing in float32, which is faster on a CPU. --dtype stored saves memory.")
    if config.grad_checkpoint:
        note("--grad-checkpoint is not needed: the budget decides what is recomputed.")
    untrained = adapters.trained_checksum(training.model)
    if not config.resume:
        state.untrained = untrained
    if state.base not in (None, training.base):
        raise _other_base(config)
    objective.remembered = state.remembered
    objective.prepare(training.model, training.loss, is_start=state.untrained in (None, untrained))
    if config.resume:
        _load_checkpoint(training, config)
    state.base, state.budget = training.base, budget
    state.placement, state.fit = training.placement, training.fit
    emit(Planned(training.text, budget, max(state.iteration, 0), objective.iterations))
    return training


def _describe(model: Any, objective: Objective) -> None:
    require_known_tokens(model, objective.tokenizer, objective.sets.values())
    trained = sum(x.size for x in trees.leaves(model.trainable_parameters())) / 1e6
    total = get_total_parameters(model) / 1e6
    note(f"Trainable parameters: {trained / total:.3%} ({trained:.3f}M/{total:.3f}M)")


def _load_checkpoint(training: Training, config: Config) -> None:
    try:
        training.step.load(Path(config.adapter_path, files.CHECKPOINT))
    except OtherBaseError:
        raise _other_base(config) from None
    except LoadError as error:
        raise Error(f"Cannot --resume: {error.reason}") from None


def _other_base(config: Config) -> Error:
    start = " with this --resume-adapter-file" * (config.fine_tune_type == "full")
    return Error(
        f"Cannot --resume: --model {config.model}{start * bool(config.resume_adapter_file)} has "
        f"other weights than the saved run's. {RESUME_CURE}"
    )
