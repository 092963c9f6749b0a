"""One call that trains: on one process or many, compiled or not, in one piece or several."""

import math
import numbers
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.handles import random_key
from .._mlx.limits import within_working_set
from ..distributed.averager import GradientAverager
from ..modules.ties import Ties
from ..policies import Policy
from ..rows import require_count
from ..state.boundary import Opaque
from ..state.snapshot import Snapshot
from .compiled import Compiled
from .gradients import Means, accumulate, differentiate
from .recomputing import check_blocks
from .replicas import Replicas, batch_norms
from .update import apply_gradients, evaluate_update, gradient_norm, sharded_layers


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
    """True if nothing was updated, because the gradient was not finite or the weight was 0."""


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
) -> Callable[..., StepResult]:
    """Make ``step(*batch)``, which updates ``model`` and ``optimizer`` and evaluates them.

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

    Example:
        >>> from mlx.optimizers import SGD
        >>> model = nn.Linear(2, 1)
        >>> step = make_train_step(model, lambda m, x: m(x).square().mean(), SGD(0.1))
        >>> first, second = step(mx.ones((4, 2))), step(mx.ones((4, 2)))
        >>> (second.loss < first.loss).item(), second.weight.item(), second.skipped
        (True, 4.0, False)
    """
    _require_types(model, loss_fn, optimizer, averager)
    require_count(micro_batches, "[make_train_step] micro_batches")
    if max_grad_norm is not None and not (
        isinstance(max_grad_norm, numbers.Real) and max_grad_norm > 0
    ):
        raise ValueError(
            f"[make_train_step] max_grad_norm must be above 0 or None, but is {max_grad_norm!r}."
        )
    if remat_policy is not None:
        check_blocks(model, remat_policy)
    piece: Any = partial(differentiate, model, loss_fn, remat_policy)
    update: Any = partial(apply_gradients, model, optimizer)
    if compile:
        piece, update = Compiled(piece), Compiled(update)
    return _TrainStep(model, optimizer, piece, update, micro_batches, max_grad_norm, averager)


class _TrainStep(Opaque):
    """Computes and checks everything that can fail first, and only then updates."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        piece: Callable[..., Any],
        update: Callable[..., None],
        micro_batches: int,
        max_grad_norm: float | None,
        averager: Any,
    ) -> None:
        self._model, self._optimizer = model, optimizer
        self._piece, self._update = piece, update
        self._micro_batches, self._max_grad_norm = micro_batches, max_grad_norm
        self._sharded = sharded_layers(model)
        if self._sharded and averager is not False:
            raise ValueError(
                f"[make_train_step] The layer {self._sharded[0][0] or 'at the root'} is sharded, "
                "and averaging would mix its different parts. Pass averager=False."
            )
        if averager is None and mx.distributed.init().size() > 1:
            averager = GradientAverager()
        self._replicas = Replicas(model, optimizer, averager) if averager else None
        self._ties = Ties(model)
        self._initialised: set[str] = set()
        self._shapes: list[Any] = []

    def __call__(self, *batch: Any) -> StepResult:
        with within_working_set():
            result = self._step(batch)
        # Buffers of one shape serve the next step. Those of changing shapes would only pile up.
        shapes = [getattr(leaf, "shape", None) for leaf in trees.leaves(batch)]
        if shapes != self._shapes:
            mx.clear_cache()
        self._shapes = shapes
        return result

    def _step(self, batch: tuple[Any, ...]) -> StepResult:
        self._ties.retie(self._model)
        if self._replicas:
            self._replicas.require_same_weights()
        result = self._step_or_restore(trees.map_leaves(_from_numpy, batch))
        # Only now that the snapshots are gone can the old weights be freed as the new ones come.
        evaluate_update(self._model, self._optimizer)
        if self._replicas:
            self._replicas.note_agreed()
        return result

    def _step_or_restore(self, batch: tuple[Any, ...]) -> StepResult:
        with _restoring(self._model) as before:
            means, weight = self._means(batch)
            # Evaluated together with the norm, the backward pass would hold more activations.
            mx.eval(means, self._model.state, random_key())
            norm = gradient_norm(means.gradients, self._model, self._sharded)
            skipped = not math.isfinite(float(norm)) or weight == 0
            if skipped:
                before.restore()
            else:
                self._apply(means, float(norm))
        return StepResult(means.loss, mx.array(weight), norm, means.metrics, skipped)

    def _means(self, batch: tuple[Any, ...]) -> tuple[Means, float]:
        with self._replicas.together() if self._replicas else nullcontext():
            if self._micro_batches > 1 and (norms := batch_norms(self._model)):
                raise ValueError(
                    f"[make_train_step] The BatchNorm {norms[0][0] or 'at the root'} would see "
                    "micro-batches instead of the batch, which changes the update. Pass "
                    "micro_batches=1, put it in eval mode, or use GroupNorm or LayerNorm."
                )
            local = accumulate(self._piece, self._model, batch, self._micro_batches)
        return self._replicas.average(*local) if self._replicas else local

    def _apply(self, means: Means, norm: float) -> None:
        # An optimizer makes state by itself only once, not for weights that are unfrozen later.
        is_new = not self._initialised.issuperset(means.gradients)
        # A compiled call changes nothing unless it succeeds.
        at_risk = is_new or not isinstance(self._update, Compiled)
        limit = self._max_grad_norm
        scale = None if limit is None else mx.array(limit / norm if norm > limit else 1.0)
        with _restoring(self._optimizer if at_risk else None):
            if is_new:
                self._optimizer.init(self._model.trainable_parameters())
            self._update(means.gradients, scale)
        self._initialised = set(means.gradients)


@contextmanager
def _restoring(root: Any) -> Iterator[Snapshot]:
    """Put all that ``root`` reaches back if the block raises."""
    before = Snapshot(root)
    try:
        yield before
    except BaseException:
        before.restore()
        raise


def _from_numpy(leaf: Any) -> Any:
    return mx.array(leaf) if type(leaf).__module__ == "numpy" and leaf.ndim else leaf


def _require_types(model: Any, loss_fn: Any, optimizer: Any, averager: Any) -> None:
    for name, value, fits, wanted in (
        ("model", model, isinstance(model, nn.Module), "an mlx.nn.Module"),
        ("loss_fn", loss_fn, callable(loss_fn), "a function of (model, *batch)"),
        ("optimizer", optimizer, isinstance(optimizer, Optimizer), "an optimizer instance"),
        ("averager", averager, callable(averager) or not averager, "a GradientAverager or False"),
    ):
        if not fits:
            raise TypeError(
                f"[make_train_step] {name} must be {wanted}, but is {type(value).__name__}."
            )
