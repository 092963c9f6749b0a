"""``--dry-run``: what a run would train on and whether it will fit, without its weights."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from ..planning.plan import in_mib
from .config import Config
from .data import Dataset
from .data.prompts import Prompts
from .errors import refusing
from .evaluation.scoring import row_sizes
from .events import Working, emit, note
from .fit import Forecast, budget_of, estimate_inference, estimate_sampling, estimate_training
from .model import adapters, pretrained
from .model.vocabulary import require_known_tokens
from .objectives import Objective, Rollouts
from .trainer import Job, model_to_train

_ERRORS = OSError, RuntimeError, ValueError, LookupError, AttributeError, TypeError


def preview(config: Config, job: Job | None, test: Objective | None) -> None:
    """Describe a run that trains as ``job``, or tests on the rows of ``test``, or does both."""
    objectives = [each for each in (job and job.objective, test) if each]
    sets = {split: rows for each in objectives for split, rows in each.sets.items() if len(rows)}
    for split, dataset in sets.items():
        _describe_rows(split, dataset, config.max_seq_length)
    if job:
        batches = job.objective.iterations
        updates = -(-batches // config.grad_accumulation_steps)
        epochs = batches / config.grad_accumulation_steps / job.objective.updates_per_epoch
        note(f"The run: {batches:,} batches, {updates:,} updates, {epochs:,.2f} epochs.")
        note(job.objective.describe_batches())
    split, dataset = next(iter(sets.items()))
    note(f"The first {split} row up to its last target, with the targets in [[ and ]]:")
    tokenizer = objectives[0].tokenizer
    note("\n\n".join(_marked(dataset, side, tokenizer) for side in range(dataset.sequences)))
    emit(Working("Estimating the memory"))
    with refusing(f"Cannot estimate the memory of --model {config.model}", *_ERRORS):
        load = _shapes(config, job)
        require_known_tokens(load(), tokenizer, sets.values())
        forecasts = {"": _estimate(load, job)} if job else {}
        if test:
            forecasts["The test. "] = estimate_inference(load, row_sizes(test, "test"), config)
    for title, forecast in forecasts.items():
        _describe_memory(title, forecast, budget_of(config))
    note(f"Estimated peak memory: {max(each.peak for each in forecasts.values()) / 1e9:.3f} GB")


def _estimate(load: Callable[[], Any], job: Job) -> Forecast:
    if isinstance(job.objective, Rollouts):
        return estimate_sampling(load, job.objective, job.config)
    return estimate_training(load, job.objective, job.config)


def _shapes(config: Config, job: Job | None) -> Callable[[], Any]:
    if job:
        return partial(model_to_train, job, pretrained.load_shapes)
    return lambda: adapters.for_inference(
        pretrained.load_shapes(config.model, config.trust_remote_code), config, None
    )


def _describe_rows(split: str, dataset: Dataset, limit: int) -> None:
    lengths, targets = dataset.given, f", {dataset.counts.sum():,} targets"
    if isinstance(dataset, Prompts):
        lengths, targets = lengths - 1, ""
    note(
        f"{split}: {len(lengths):,} rows, {lengths.sum():,} tokens{targets}. "
        f"Lengths: shortest {lengths.min()}, median {np.median(lengths):.0f}, longest "
        f"{lengths.max()}. {dataset.truncated:,} truncated at {limit}."
    )
    if dataset.ignored_columns:
        note(f"  Ignored columns: {', '.join(dataset.ignored_columns)}.")
    for adjustment, count in dataset.adjustments.items():
        note(f"  {count:,} row(s) {adjustment}.")


def _describe_memory(title: str, forecast: Forecast, budget: int) -> None:
    note(f"{title}Memory budget: {in_mib(budget)}. {forecast.text or 'Too small.'}")
    for is_on_disk, least in forecast.least_budgets.items():
        where = "on disk" if is_on_disk else "in memory"
        note(f"The least budget with the weights {where}, with a margin: --memory-budget {least}")


def _marked(dataset: Dataset, side: int, tokenizer: Any) -> str:
    if isinstance(dataset, Prompts):
        return f"{tokenizer.decode(dataset.tokens(0))}[[a sampled completion]]"
    tokens, mask = dataset.sequence(0, side)
    text, end, shown = "", 0, 0
    for is_target, run in groupby(mask):  # Tokens that are decoded apart may lose their spaces.
        end += len(list(run))
        piece = tokenizer.decode(tokens[:end].tolist())[shown:]
        text, shown = text + (f"[[{piece}]]" if is_target else piece), shown + len(piece)
    return text
