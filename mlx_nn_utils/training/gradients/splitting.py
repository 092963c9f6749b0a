"""Refusing a loss that micro-batches would change.

Note [Trying a split]
Before the first update, the loss runs in eval mode on the micro-batches, and on them joined in
pairs. A mean over rows gives the same both ways. Where pairs would not fit in memory, halves come
first; but halves may part rows that belong together, so only pairs can refuse a loss. A difference
may be the noise of random draws, so it counts only if it stands out over many rounds. A loss may
talk to other ranks, so all ranks make the same calls, and decide together.
"""

import math
from collections.abc import Callable
from statistics import fmean, variance
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.graphs import kinds_in
from ..._mlx.handles import alias, random_key, set_random_key
from ..._mlx.limits import memory_limit
from ...distributed.replicas import Replicas
from ...planning.fixed import FixedPlan
from ...precision import is_half
from ...state.entries import modules_among
from ...state.snapshot import snapshot_of_call
from .batches import Batch, MicroBatch, split_batch
from .checks import can_be_undone
from .losses import ModelLoss

_SMALL_LOSS = 0.05
"""A smaller loss may be a difference of larger terms, and have their rounding."""

_ROUNDS_TO_PASS, _ROUNDS_TO_REFUSE, _MOST_ROUNDS = 4, 8, 32
_ERRORS_TO_REFUSE = 7
"""So many standard errors come by chance about once in 100,000 runs."""

_COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "Send", "Recv")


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
    loss: ModelLoss, batch: Batch, count: int, replicas: Replicas, planner: FixedPlan | None
) -> None:
    """Raise if ``count`` micro-batches change the loss. An eval step has no ``planner``.

    It leaves no trace, and stays due until a batch has shown the answer.
    """
    with replicas.sync("step" if planner else "evaluate") as report:
        report.number = count > 1
        trial = _Trial(loss, batch, count, replicas)
        if count > 1:
            trial.prepare(planner)
    if not report.total or trial.run(planner):
        loss.checks.due.remove("split")


class _Trial:
    """One rank's forward passes over one batch. See Note [Trying a split]."""

    def __init__(self, loss: ModelLoss, batch: Batch, count: int, replicas: Replicas) -> None:
        self._loss, self._replicas = loss, replicas
        self._batch, self._count = batch, count
        self._singles: list[MicroBatch] = []
        self._pairs, self._halves = self._singles, self._singles
        self._is_possible, self._has_weight = True, False

    def prepare(self, planner: FixedPlan | None) -> None:
        """Cut the batch, and raise what needs no trial."""
        loss, batch, count = self._loss, self._batch, self._count
        self._singles = split_batch(batch, count, loss.who)
        self._pairs = split_batch(batch, count, loss.who, joined=2)
        self._halves = split_batch(batch, 2 * count, loss.who)
        if planner:
            planner.hooks_for(self._singles[0].batch)
        self._before = snapshot_of_call(loss.model, loss.fn, batch)
        refuse_batch_norms(loss, modules_among(self._before.entries), planner is not None)
        self._is_possible = can_be_undone(self._before)
        if not self._is_possible and (doubt := self._singles[0].doubt):
            raise ValueError(f"{loss.who} The batch's rows are unclear: {doubt}.")

    def run(self, planner: FixedPlan | None) -> bool:
        """Raise if the split changes the loss. Give False if a later batch may show more."""
        if not all(self._gathered(self._is_possible)):
            return True
        if not any(self._gathered(len(self._singles) > 1)):
            return False
        try:
            if not self._stays_in_step():
                return True
            fault = self._fault(planner)
        finally:
            if self._singles:
                self._before.restore(generators=True)
        if fault:
            doubt = self._singles[0].doubt if self._singles else None
            raise ValueError(
                f"{self._loss.who} micro_batches changes this loss: they give {fault[0]:.4g}, but "
                f"{fault[1]:.4g} when joined in pairs. Only a mean over rows that do not depend on "
                "each other can be split. Take the mean in place of a sum, and return what it is a "
                "mean over, such as the count of tokens, as the second value. For a loss that "
                "compares rows, pass micro_batches=1."
                + (f" Also, the batch's rows are unclear: {doubt}." if doubt else "")
            )
        return any(self._gathered(self._has_weight))

    def _stays_in_step(self) -> bool:
        """Tell whether each call that needs other ranks will be made on all of them."""
        counts = self._gathered([len(x) for x in (self._singles, self._pairs, self._halves)])
        if counts == [counts[0]] * mx.distributed.init().size():
            return True
        talks = any(name in kind for kind in self._kinds() for name in _COLLECTIVES)
        return not any(self._gathered(talks))

    def _fault(self, planner: FixedPlan | None) -> list[float] | None:
        if planner:
            pairs_fit = planner.has_room_for_two(lambda: self._mean(self._singles[:1]))
        else:
            pairs_fit = len(self._halves) == len(self._singles)
        if not all(self._gathered(pairs_fit)) and not self._difference(self._halves, True):
            return None
        return self._difference(self._pairs, False)

    def _difference(self, others: list[MicroBatch], if_unknown: bool) -> list[float] | None:
        """Give the two means of the first rank on which they differ, if there is one."""
        is_coarse = any(map(is_half, trees.leaves(self._loss.model.parameters())))
        samples: tuple[list[float], list[float]] = [], []
        differs: bool | None = None
        while None in self._gathered(differs):
            for values, parts in zip(samples, (self._singles, others), strict=True):
                values.append(self._mean(parts))
            if differs is None and not all(map(math.isfinite, samples[0] + samples[1])):
                differs = if_unknown and math.isfinite(samples[0][-1])
            elif differs is None:
                differs = _differ(*samples, 0.03 if is_coarse else 3e-3)
        # Draws from a key of the loss's own are the same in each round, and yet are noise.
        if any(self._gathered(differs)) and "RandomBits" in self._kinds():
            differs = differs and len(set(samples[0])) > 1
        found = self._gathered(list(map(fmean, samples)) if differs else None)
        return next(filter(None, found), None)

    def _mean(self, parts: list[MicroBatch]) -> float:
        """Give the mean loss, or NaN if there is none."""
        total = weights = 0.0
        for part in parts:
            value, weight = self._tried(part, _evaluated, (math.nan, 1.0))
            total, weights = total + (value * weight if weight else 0), weights + weight
        self._has_weight |= weights > 0
        return total / weights if weights else math.nan

    def _kinds(self) -> set[str]:
        found = [self._tried(part, lambda x, _: kinds_in(x), set()) for part in self._singles[:1]]
        return set().union(*found)

    def _tried(self, part: MicroBatch, read: Callable[[mx.array, Any], Any], otherwise: Any) -> Any:
        """Read a loss and its weight. All is put back but the generators, which draw on."""
        try:
            outcome = self._loss.evaluate(part.batch)
            return read(outcome.loss, part.rows if outcome.weight is None else outcome.weight)
        except Exception:  # The step itself will show whether that matters.
            return otherwise
        finally:
            key = alias(random_key())
            self._before.restore()
            set_random_key(key)

    def _gathered(self, value: Any) -> list[Any]:
        replicas = self._replicas
        return (replicas if replicas.are_several else replicas.sharded).gathered(value)


def _evaluated(loss: mx.array, weight: Any) -> tuple[float, float]:
    with memory_limit(1):
        return float(loss), float(weight)


def _differ(one: list[float], other: list[float], tolerance: float) -> bool | None:
    """Tell whether two samples have different means; None if it takes another round."""
    rounds = len(one)
    excess = abs(fmean(one) - fmean(other)) - tolerance * max(abs(fmean(one)), _SMALL_LOSS)
    if excess <= 0:
        return False
    if rounds < _ROUNDS_TO_PASS:
        return None
    error = math.sqrt((variance(one) + variance(other)) / rounds)
    if rounds >= _ROUNDS_TO_REFUSE and excess > _ERRORS_TO_REFUSE * error:
        return True
    return False if excess < error or rounds >= _MOST_ROUNDS else None
