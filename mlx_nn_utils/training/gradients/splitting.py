"""Checking that micro-batches give the loss of their whole batch."""

import math
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.handles import node_id, random_key
from ...advice import Advice
from ...planning.fixed import FixedPlan
from ...precision import is_half
from ...state.boundary import marked_ids
from ...state.entries import modules_among
from ...state.snapshot import Snapshot, snapshot_of_call
from .batches import Batch, MicroBatch, split_batch
from .losses import ModelLoss

_SMALL_LOSS = 0.05
"""A smaller loss may be a difference of larger terms, and have their rounding."""


def refuse_batch_norms(loss: ModelLoss, modules: list[nn.Module], is_training: bool) -> None:
    """Raise if one of the modules that the loss reaches takes statistics over the batch."""
    for norm in (m for m in modules if isinstance(m, nn.BatchNorm)):
        if (is_training and norm.training) or "running_mean" not in norm:
            paths = (p or "at the root" for p, m in loss.model.named_modules() if m is norm)
            raise ValueError(
                f"{loss.who} The BatchNorm {next(paths, 'outside the model')} would see "
                "micro-batches instead of the batch, which changes the result. Pass "
                "micro_batches=1, put it in eval mode, or use GroupNorm or LayerNorm."
            )


def check_split(
    loss: ModelLoss, batch: Batch, count: int, planner: FixedPlan, advice: Advice
) -> None:
    """Warn if the micro-batches give another loss than they do when joined in pairs.

    It takes forward passes in eval mode, and only where they fit and leave no trace.
    """
    if mx.distributed.init().size() > 1:  # The loss may need the other ranks.
        return
    singles, pairs = (split_batch(batch, count, loss.who, joined) for joined in (1, 2))
    planner.hooks_for(singles[0].batch)
    before = snapshot_of_call(loss.model, loss.fn, batch)
    refuse_batch_norms(loss, modules_among(before.entries), is_training=True)
    if len(singles) < 2 or not planner.has_room or not _can_be_undone(before):
        return
    try:
        apart, together = (_mean(loss, parts, before) for parts in (singles, pairs))
    except Exception:  # The step itself will show whether that matters.
        return
    tolerance = 0.03 if any(map(is_half, trees.leaves(loss.model.parameters()))) else 3e-3
    if abs(apart - together) > tolerance * max(abs(apart), _SMALL_LOSS):
        advice.warn_once(
            "split",
            f"micro_batches changes this loss: they give {apart:.4g}, but {together:.4g} when "
            "joined in pairs. Only a mean over rows that do not depend on each other may be "
            "split, with what it is a mean over as its second value. Else pass micro_batches=1.",
        )


def _can_be_undone(state: Snapshot) -> bool:
    held = [x for entry in state.entries for x in (*entry.parts, *entry.contents)]
    is_marked = not marked_ids().isdisjoint(map(id, held))
    return not (state.unrepeatable or is_marked or any(isinstance(x, Iterator) for x in held))


def _mean(loss: ModelLoss, parts: list[MicroBatch], before: Snapshot) -> float:
    values = [_value(loss, part, before) for part in parts]
    return sum(x * weight for x, weight in values if weight) / sum(weight for _, weight in values)


def _value(loss: ModelLoss, part: MicroBatch, before: Snapshot) -> tuple[float, float]:
    """Give the loss and its weight; or NaN for a loss that draws random numbers."""
    try:
        outcome = loss.evaluate(part.batch)
        has_drawn = node_id(random_key()) != node_id(before.values[0])
        has_drawn |= any(entry.handler.generator for entry, _ in before.changes())
        weight = part.rows if outcome.weight is None else outcome.weight
        return math.nan if has_drawn else float(outcome.loss), float(weight)
    finally:
        before.restore(generators=True)
