"""One call that trains: on one process or many, compiled or not, in one piece or several."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.limits import BufferCache, within_working_set
from ..modules.ties import Ties
from ..policies import Policy
from ..rows import require_count
from ..state.boundary import Opaque
from .advice import Advice
from .arguments import require_kinds
from .batches import Batch
from .compiled import Compiled, Eager
from .losses import Means, differentiate
from .norm import gradient_norm, sharded_layers
from .optimizers import describe_settings
from .passes import BatchPass
from .recomputing import check_policy
from .replicas import Replicas
from .saving import SavedRuns
from .transaction import Transaction, interrupt_deferred
from .update import Update, WholeUpdate

_WHO = "[make_train_step]"


class StepResult(NamedTuple):
    """What a step saw, over all its micro-batches and ranks. The arrays are evaluated."""

    loss: mx.array
    """The mean loss, before the update."""
    weight: mx.array
    """The sum of the weights that the loss gave, or else the number of rows."""
    grad_norm: mx.array
    """The norm of all gradients, before clipping."""
    metrics: Any
    """The weighted mean of the loss's metrics; ``{}`` if it has none."""
    skipped: bool
    """True if nothing was updated, because the weight was 0 or something was not finite."""


def make_train_step(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    optimizer: Optimizer,
    *,
    remat_policy: Policy | None = None,
    micro_batches: int = 1,
    max_grad_norm: float | None = None,
    averager: Callable[..., Any] | Literal[False] | None = None,
    compile: bool = True,
    tied: bool = True,
) -> "TrainStep":
    """Make ``step(*batch, **named_batch)``, which updates ``model`` and ``optimizer``.

    A step that is skipped or raises leaves both as the last completed step left them.

    Args:
        model: The module to train.
        loss_fn: ``loss_fn(model, *batch)`` gives a mean loss, ``(loss, weight)`` or
            ``(loss, weight, metrics)``. The weight is what the loss is a mean over, such as the
            number of tokens.
        optimizer: Any optimizer from ``mlx.optimizers``.
        remat_policy: If given, each of the model's repeated blocks is recomputed under it.
        micro_batches: The number of pieces to split the batch into, along its first axis.
        max_grad_norm: If given, larger gradients are scaled down to this norm.
        averager: A :class:`GradientAverager`, or False for no averaging. By default one over all
            ranks.
        compile: Whether to compile. A change made in Python between steps is honoured either way.
        tied: Whether one array in two trainable places is one weight. False trains them apart.

    Example:
        >>> from mlx.optimizers import SGD
        >>> model = nn.Linear(2, 1)
        >>> step = make_train_step(model, lambda m, x: m(x).square().mean(), SGD(0.1))
        >>> first, second = step(mx.ones((4, 2))), step(mx.ones((4, 2)))
        >>> (second.loss < first.loss).item(), second.weight.item(), second.skipped
        (True, 4.0, False)
    """
    require_kinds(_WHO, model=model, loss_fn=loss_fn, optimizer=optimizer, averager=averager)
    require_count(micro_batches, f"{_WHO} micro_batches")
    if max_grad_norm is not None and not (
        isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0
    ):
        raise ValueError(f"{_WHO} max_grad_norm must be above 0 or None, but is {max_grad_norm!r}.")
    if averager is not False and (sharded := sharded_layers(model)):
        raise ValueError(
            f"{_WHO} The layer {sharded[0][0] or 'at the root'} is sharded, and averaging would "
            "mix its different parts. Pass averager=False."
        )
    advice, replicas = Advice(_WHO), Replicas(averager, _WHO)
    if remat_policy is not None:
        check_policy(model, remat_policy, advice)
    piece = partial(differentiate, model, loss_fn, remat_policy, tied, advice)
    call = (Compiled if compile else Eager)(piece, advice)
    return TrainStep(
        model,
        optimizer,
        BatchPass(model, call, micro_batches, replicas, advice, training=True),
        WholeUpdate(model, optimizer, tied, compile, advice),
        SavedRuns(model, loss_fn, optimizer, replicas),
        Ties(model) if tied else None,
        max_grad_norm,
        replicas,
        advice,
    )


@dataclass(eq=False, repr=False)
class TrainStep(Opaque):
    """What :func:`make_train_step` gives. It checks all that can fail, and only then commits."""

    _model: nn.Module
    _optimizer: Optimizer
    _batch_pass: BatchPass
    _update: Update
    _runs: SavedRuns
    _ties: Ties | None
    _max_grad_norm: float | None
    _replicas: Replicas
    _advice: Advice

    def __post_init__(self) -> None:
        self._sharded = sharded_layers(self._model)
        self._cache = BufferCache()

    def __call__(self, /, *batch: Any, **named_batch: Any) -> StepResult:
        """Train on one batch. All arguments go to the loss, after the model."""
        with interrupt_deferred(), within_working_set():
            self._begin()
            result = self._attempt((batch, named_batch))
            # Only now that the snapshots are gone can the old weights be freed as the new come.
            if not result.skipped:
                self._update.finish()
            self._replicas.note_agreed(self._model, self._optimizer)
            self._cache.note_shapes(trees.leaves([batch, named_batch]))
        return result

    def save(self, folder: str | PathLike[str], extra: Any = None) -> None:
        """Store what training has changed in ``folder``, in place of an earlier save there.

        That is the trainable weights, changed buffers, ties, the optimizer's state and each rank's
        random key. Call it on every rank; the first one writes. If it fails or is killed, the
        earlier save stays whole.

        Args:
            folder: It is made if need be.
            extra: Anything that JSON holds, such as the step's number.
        """
        with interrupt_deferred():
            self._runs.save(folder, extra, before=self._retie)

    def load(self, folder: str | PathLike[str]) -> Any:
        """Go on from the save in ``folder``, and give its ``extra``. Call it on every rank.

        Raises:
            FileNotFoundError: If the folder holds no save.
            ValueError: If the save is damaged, or from another model or optimizer. Nothing changes.
        """
        with interrupt_deferred():
            extra = self._runs.load(folder)
            self._update.forget()
            if self._ties:
                self._ties.note()
        return extra

    def _retie(self) -> None:
        if self._ties:
            self._ties.retie()

    def _begin(self) -> None:
        with self._replicas.together("begin") as report:
            self._retie()
            self._runs.note_start()
            report.number = self._replicas.has_new_weights(self._model, self._optimizer)
        if report.total:
            self._replicas.require_same_weights(self._model, self._optimizer)

    def _attempt(self, batch: Batch) -> StepResult:
        with Transaction() as transaction:
            means, weight = self._batch_pass(batch, transaction)
            with self._replicas.together("update") as report:
                norm = gradient_norm(means.gradients, self._model, self._sharded)
                reason = self._update_or_reason(means, weight, float(norm), transaction)
                self._advice.note_step(reason)
                if self._replicas.are_several:
                    report.facts = describe_settings(self._optimizer)
                    report.facts.append(("max_grad_norm", str(self._max_grad_norm)))
                    report.cure = "Make the same changes to the optimizer on every rank."
            (transaction.skip if reason else transaction.commit)()
        return StepResult(means.loss, mx.array(weight), norm, means.metrics, bool(reason))

    def _update_or_reason(
        self, means: Means, weight: float, norm: float, transaction: Transaction
    ) -> tuple[str, str] | None:
        """Update; or give a topic, and the reason to skip."""
        if weight == 0:
            return "no weight", "the weight, loss_fn's second value, was 0. Check the masks."
        if not math.isfinite(norm):
            return "not finite", (
                f"the gradient was not finite, at a loss of {float(means.loss):.4g}. Check the "
                "batches for NaN, lower the learning rate, or train in bfloat16 or float32."
            )
        limit = self._max_grad_norm
        scale = None if limit is None else limit / norm if norm > limit else 1.0
        if fault := self._update.attempt(means.gradients, scale, transaction):
            self._advice.warn_once("bad update", f"A step was skipped: {fault}")
            return "bad update", fault
        return None
