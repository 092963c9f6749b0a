"""One pass over a batch: its means over all micro-batches and ranks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import random_key
from ..precision import eval_arrays, float64_safe, is_float, widen, zeros_like
from ..state.boundary import Opaque
from ..state.entries import modules_among
from ..state.snapshot import Snapshot
from .advice import Advice
from .batches import Batch, Piece, split_batch
from .buffers import Buffers
from .losses import Means, Outcome
from .replicas import Replicas
from .transaction import Transaction


class Seen(NamedTuple):
    """The means of a batch, with this rank's weight and that of all ranks."""

    means: Means
    own: float
    total: float


class BatchPass(Opaque):
    """Runs a function of a piece over a batch.

    Args:
        model: The model that the function works on.
        piece: Gives the :class:`Outcome` of some rows.
        micro_batches: The most pieces to make.
        replicas: The other ranks.
        advice: For the warnings.
        training: False if the function puts all modules into eval mode.
        lazy: True leaves the gradients unevaluated, and as this rank's own.
    """

    def __init__(
        self,
        model: nn.Module,
        piece: Callable[..., Any],
        micro_batches: int,
        replicas: Replicas,
        advice: Advice,
        training: bool,
        lazy: bool = False,
    ) -> None:
        self._lazy = lazy
        self._model, self._piece, self._micro_batches = model, piece, micro_batches
        self._replicas, self._advice, self._training = replicas, advice, training

    def __call__(self, batch: Batch, transaction: Transaction) -> Seen:
        """Give the evaluated means. Modules' changes go into ``transaction``."""
        buffers = Buffers(self._model, shared=self._replicas.are_several)
        with self._replicas.together("step" if self._training else "evaluate") as report:
            pieces = split_batch(batch, self._micro_batches, self._advice.who)
            means, report.number = self._accumulate(pieces, buffers, transaction)
            written = buffers.written()
            self._replicas.prepare_average(report, means, written)
        gradients = means.gradients
        if not self._lazy:
            gradients = self._replicas.average_gradients(gradients, report.number)
        loss, metrics = self._replicas.average_results(means, written, report.number)
        # Evaluated together with the norm, the backward pass would hold more activations.
        eval_arrays(loss, metrics, [] if self._lazy else gradients, buffers.state(), random_key())
        return Seen(Means(loss, metrics, gradients), report.number, report.total)

    def _accumulate(
        self, pieces: list[Piece], buffers: Buffers, transaction: Transaction
    ) -> tuple[Means, float]:
        """Leave the last piece unevaluated, so that averaging can overlap its backward pass."""
        sums: Any = None
        weights: list[float] = []
        for piece in pieces:
            if weights:
                eval_arrays(sums, buffers.state(), random_key())
            before = partial(self._before_piece, buffers, transaction)
            outcome: Outcome = self._piece(piece.batch, before=before)
            weights.append(self._weight(outcome.weight, piece.rows))
            self._warn_of_doubt(piece, by_rows=outcome.weight is None)
            may_be_metric = _may_be_metric(outcome) and sum(p.rows for p in pieces) > 1
            means = outcome.means if weights[-1] else self._blank(outcome.means)
            sums = means if self._micro_batches == 1 else self._added(sums, means, weights[-1])
            del outcome, means  # Held on to, the piece's gradients would outlive their addition.
        self._advice.note_weights(weights, may_be_metric)
        total = sum(weights)
        return sums if self._micro_batches == 1 else divided(sums, total), total

    def _blank(self, means: Means) -> Means:
        """Replace the means of a weight of 0, which are 0 / 0."""
        blank: Means = trees.map_leaves(zeros_like, means)
        # The gradient of a fully sharded weight is that of all ranks, which wait for this one.
        return (
            blank._replace(gradients=means.gradients) if self._replicas.parted.wrappers else blank
        )

    def _before_piece(self, buffers: Buffers, transaction: Transaction, reads: Snapshot) -> None:
        if buffers.modules:
            return
        modules = modules_among(reads.places)
        transaction.protect(partial(reads.restore_within, modules))
        buffers.note(modules)
        if self._training:
            self._advice.check_checkpoints(self._model, reads, modules)
        if self._micro_batches > 1:
            self._refuse_batch_norms(modules)

    def _refuse_batch_norms(self, modules: list[nn.Module]) -> None:
        for module in modules:
            if isinstance(module, nn.BatchNorm) and (
                (self._training and module.training) or "running_mean" not in module
            ):
                paths = (p or "at the root" for p, m in self._model.named_modules() if m is module)
                raise ValueError(
                    f"{self._advice.who} The BatchNorm {next(paths, 'outside the model')} would "
                    "see micro-batches instead of the batch, which changes the result. Pass "
                    "micro_batches=1, put it in eval mode, or use GroupNorm or LayerNorm."
                )

    def _warn_of_doubt(self, piece: Piece, by_rows: bool) -> None:
        is_weighed = self._replicas.are_several or not self._training
        if piece.doubt and (self._micro_batches > 1 or (by_rows and is_weighed)):
            self._advice.warn_once(
                "rows",
                f"The batch's rows are unclear: {piece.doubt}. "
                "To weigh batches by another count, return it as loss_fn's second value.",
            )

    def _weight(self, given: Any, rows: int) -> float:
        weight = float(rows if given is None else given)
        if not 0 <= weight < math.inf:
            raise ValueError(
                f"{self._advice.who} loss_fn gave the weight {weight}. The second value must be "
                "what the loss is a mean over, such as a count of tokens; metrics come third."
            )
        return weight

    def _added(self, sums: Any, means: Means, weight: float) -> Any:
        terms = weighted(means, weight)
        return terms if sums is None else added(sums, terms, self._advice.who, "micro-batches")


def _may_be_metric(outcome: Outcome) -> bool:
    is_fraction = is_float(outcome.weight) or isinstance(outcome.weight, float)
    return is_fraction and not outcome.has_metrics


def weighted(means: Any, weight: float) -> Any:
    """Turn a tree of means into sums, in at least float32."""
    return trees.map_leaves(float64_safe(lambda x: widen(x) * weight), means)


def divided(sums: Any, weight: float) -> Any:
    """Turn a tree of sums into means, which are 0 where there is no weight."""
    return trees.map_leaves(float64_safe(lambda x: x / (weight or 1)), sums)


def added(one: Any, other: Any, who: str, of_what: str) -> Any:
    """Add two trees of sums, or raise if their metrics do not match."""

    @float64_safe
    def add(path: str, pair: list[mx.array]) -> mx.array:
        if pair[0].shape != pair[1].shape:
            raise ValueError(
                f"{who} A metric has the shapes {pair[0].shape} and {pair[1].shape} in two "
                f"{of_what}. Reduce it to a mean over the rows."
            )
        return pair[0] + pair[1]

    return trees.zip_map(add, [one, other], f"{who} The metrics of all {of_what}")
