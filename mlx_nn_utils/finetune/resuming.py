"""Telling whether a saved run is the one that the options describe, and putting it in place."""

import json
import warnings
from typing import Any

from ..training.checkpoints import transfer
from ..training.step import TrainStep
from .errors import Error, refusing
from .options import SCHEMA, Options, as_read_today, flag
from .outputs import Progress, all_ranks, run_folder

_FREE = {
    *("train", "test", "test_batches", "config", "resume", "resume_adapter_file", "adapter_path"),
    *("iters", "save_every", "steps_per_report", "report_to", "project_name", "data", "model"),
    *("memory_budget", "clear_cache_threshold", "grad_checkpoint", "trust_remote_code"),
    *("update_in_backward", "shard_state", "dtype", "epochs", "patience", "dry_run"),
}
"""The options that a resumed run may change, or that are compared by their effect."""

_CURE = "Put it back, or start a new run from the weights with --resume-adapter-file."


def saved_progress(options: Options) -> Progress:
    """Give the ``extra`` of the run that is to be resumed, if any."""
    if not (options.resume and options.train):
        return {}
    try:
        extra = transfer.read(run_folder(options), all_ranks())[0]["extra"]
    except (FileNotFoundError, ValueError) as error:
        raise Error(f"Cannot --resume: {str(error).removeprefix('[load] ')}") from None
    return {"dtype": "stored", **extra, "settings": as_read_today(extra["settings"])}


def starting_progress(options: Options, saved: Progress, checksums: list[int]) -> Progress:
    """Give a new run's progress, or the saved run's if it is this run.

    Its ``settings`` are what a resumed run must have in common with the saved one.
    """
    settings = {name: value for name, value in vars(options).items() if name not in _FREE}
    settings = json.loads(json.dumps(settings | {"data": checksums}, default=str))
    if saved:
        _require_same(options, settings, saved)
    done = saved.get("iteration", 0)
    return {"iteration": 0, "tokens": 0, "saved_at": done, **saved, "settings": settings}


def _require_same(options: Options, settings: dict[str, Any], saved: Progress) -> None:
    then = saved["settings"] | {"dtype": saved["dtype"]}
    now = settings | {"dtype": saved["dtype"] if options.dtype == "auto" else options.dtype}
    for name in sorted(now.keys() | then.keys(), key=lambda name: (name == "data", name)):
        was = then.get(name, SCHEMA[name].default if name in SCHEMA else None)
        if was != now.get(name):
            change = "has other tokens" if name == "data" else f"was {was!r}"
            raise Error(f"Cannot --resume: in the saved run, {flag(name)} {change}. {_CURE}")
    if options.iters < saved["iteration"]:
        asked = "--epochs makes --iters" if options.epochs else "--iters is"
        raise Error(
            f"Cannot --resume: {asked} {options.iters}, but the saved run has done "
            f"{saved['iteration']}. Raise it, or take a numbered copy of the adapters."
        )


def load_run(step: TrainStep, options: Options, has_same_base: bool) -> None:
    """Put the saved run in place."""
    other_base = f"Cannot --resume: --model {options.model} has other weights than the saved run's."
    if not has_same_base:
        raise Error(f"{other_base} {_CURE}")
    try:
        with refusing("Cannot --resume", ValueError), warnings.catch_warnings():
            # Older runs have no checksum of the whole base, only the samples that load compares.
            warnings.filterwarnings("error", r"\[load\] The frozen")
            step.load(run_folder(options))
    except UserWarning:
        raise Error(f"{other_base} {_CURE}") from None
