"""The loss and metrics of a batch, with nothing trained."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.limits import BufferCache, within_working_set
from ..advice import Advice
from ..compiling.calls import Compiled, Eager
from ..distributed.replicas import Replicas
from ..offloading.files import require_unchanged_files
from ..offloading.hooks import watching_files
from ..precision import eval_arrays
from ..rows import require_count
from ..state.boundary import Opaque
from .gradients.losses import ModelLoss
from .gradients.ranks import AveragedSource
from .gradients.source import GradientSource, added, divided, weighted
from .gradients.splitting import check_split
from .options import require_kinds
from .transaction import Transaction, interrupt_deferred

_WHO = "[make_eval_step]"


class EvalResult(NamedTuple):
    """What an eval step saw. Results add up by their weights, so ``sum`` takes a whole set's."""

    loss: mx.array
    """The mean loss."""
    weight: mx.array
    """The sum of the weights that the loss gave, or else the number of rows."""
    metrics: Any
    """The weighted mean of the loss's metrics; ``{}`` if it has none."""

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, EvalResult):
            return NotImplemented
        terms = [weighted([r.loss, r.metrics], float(r.weight)) for r in (self, other)]
        weight = self.weight + other.weight
        loss, metrics = divided(added(terms[0], terms[1], _WHO, "batches"), float(weight))
        eval_arrays(loss, metrics)
        return EvalResult(loss, weight, metrics)

    def __radd__(self, other: Any) -> Any:
        return self if isinstance(other, int) and other == 0 else NotImplemented


def make_eval_step(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    *,
    micro_batches: int = 1,
    averager: Callable[..., Any] | Literal[False] | None = None,
    compile: bool = True,
) -> "EvalStep":
    """Make ``evaluate(*batch, **named_batch)``, which gives the loss and metrics in eval mode.

    It leaves the model, and every other module that the loss reaches, as it found them.

    Args:
        model: The module to evaluate.
        loss_fn: As for :func:`make_train_step`.
        micro_batches: How many parts to split the batch into, along its first axis.
        averager: A :class:`GradientAverager`, whose group is used; or False for this rank's own
            result. By default the result is that of all ranks.
        compile: Whether to compile.

    Example:
        >>> evaluate = make_eval_step(nn.Identity(), lambda m, x: m(x).mean())
        >>> result = sum(evaluate(x) for x in (mx.zeros(3), mx.ones(1)))
        >>> result.loss.item(), result.weight.item()
        (0.25, 4.0)
    """
    require_kinds(_WHO, model=model, loss_fn=loss_fn, averager=averager)
    require_count(micro_batches, f"{_WHO} micro_batches")
    advice, replicas = Advice(_WHO), Replicas(model, averager, _WHO)
    loss = ModelLoss(model, loss_fn, _WHO)
    trace = (Compiled if compile else Eager)(loss.evaluate, advice)
    source = AveragedSource if replicas.is_needed else GradientSource
    return EvalStep(source(loss, trace, micro_batches, replicas, "evaluate"))


class EvalStep(Opaque):
    """What :func:`make_eval_step` gives: ``evaluate(*batch, **named_batch)`` measures one batch.

    All its arguments go to the loss, after the model. It returns an :class:`EvalResult`.
    """

    def __init__(self, source: GradientSource) -> None:
        self._source, self._cache = source, BufferCache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> EvalResult:
        source, batch = self._source, (args, kwargs)
        files = watching_files(source.loss.model)
        with interrupt_deferred(), within_working_set(), files, Transaction() as undo:
            if "split" in source.loss.checks.due:
                check_split(source.loss, batch, source.micro_batches, source.replicas, None)
            result = source(batch, undo)
            require_unchanged_files()
            undo.commit()
            self._cache.note_shapes(trees.leaves([args, kwargs]))
        return EvalResult(result.loss, mx.array(result.weight), result.metrics)
