"""Calling the user's loss on one micro-batch, with or without its gradients."""

import numbers
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.handles import alias, random_key, set_random_key
from ..._mlx.nodes import passthrough
from ...modules.parameters import swapped_parameters
from ...modules.ties import Trainable, Weights
from ...offloading.readers import ReadAhead, with_reads_ahead
from ...planning.fixed import exact_stock_stacks
from ...planning.strategies import Hooks
from ...precision import as_scalar, is_float, multiply
from ...recompute.stock import AfterForward
from ...state.entries import modules_among
from ...state.scope import Scope
from ...state.snapshot import snapshot_of_data
from .batches import Batch, split_batch
from .checks import Check, LossChecks
from .lookups import lookups_without_zeros
from .weighting import learned_weights, refuse_metric

_RETURNS = "loss_fn must return loss, (loss, weight) or (loss, weight, metrics)"

Milestones = list[mx.array | ReadAhead | str]
"""Barriers to evaluate in order, and between them the names of the weights that are reached."""


class Outcome(NamedTuple):
    """What the loss gave for a micro-batch, unevaluated. The weight and the metrics may be None."""

    loss: mx.array
    weight: Any
    metrics: Any
    forward: list[Any]
    """The milestones of the forward pass."""
    passes: list[tuple[Weights, Milestones]]
    """The backward passes, which all give the same gradients."""


@dataclass(eq=False)
class ModelLoss:
    """The user's loss on a model.

    Attributes:
        tied: Whether one array in two places is one weight, and gets the sum of their gradients.
        in_order: Whether the milestones name the weights as a backward pass reaches them.
        scale: Holds what the loss is multiplied by before it is differentiated, if anything.
        rank_factor: Gives one more factor from this rank's weight.
    """

    model: nn.Module
    fn: Callable[..., Any]
    who: str
    tied: bool = True
    in_order: bool = False
    scale: list[mx.array] = field(default_factory=list)
    rank_factor: Callable[[Any], mx.array] | None = None
    checks: LossChecks = field(default_factory=LossChecks)
    _one: mx.array = field(default_factory=lambda: mx.array(1.0))

    def differentiate(
        self, batch: Batch, hooks: Hooks = nullcontext, twice: bool = False
    ) -> Outcome:
        """Trace one forward pass under a plan's ``hooks``, and one backward pass or two.

        Note [Two backward passes]
        Differentiating the value that ``value_and_grad`` gives goes over the same forward pass
        again. That value is multiplied by an input that is 1, or compiling would merge the two.
        """
        trainable, milestones = Trainable(self.model, self.tied), list[Any]()
        outcomes, marks = list[Outcome](), list[AfterForward]()

        def take() -> list[Any]:
            taken, milestones[:] = milestones[:], []
            return with_reads_ahead(taken)

        def forward(values: Weights) -> mx.array:
            for name in values if self.in_order else ():
                values[name] = passthrough([values[name], partial(milestones.append, name)])[0]
            with (
                swapped_parameters(self.model, trainable.tree_of(values)),
                exact_stock_stacks(self.model),
                lookups_without_zeros(self.model) if twice else nullcontext(),
                hooks(milestones.append),
            ):
                loss, weight, metrics = self._checked_call(batch, "weight")
            marks.append(AfterForward(self.checks.modules))
            outcomes.append(Outcome(loss, weight, metrics, take(), []))
            scaled = reduce(multiply, self.scale, loss)
            if self.rank_factor is None:
                return scaled
            rows = split_batch(batch, 1, self.who)[0].rows
            return multiply(scaled, self.rank_factor(rows if weight is None else weight))

        def backward(fn: Callable[[Weights], mx.array], values: Weights) -> mx.array:
            value: mx.array
            value, gradients = mx.value_and_grad(fn)(values) if values else (fn(values), {})
            outcomes[0].passes.append((gradients, take()))
            return value

        def forward_and_backward(values: Weights) -> mx.array:
            return multiply(backward(forward, values), self._one)

        backward(forward_and_backward if twice else forward, trainable.weights)
        marks.pop().require_unchanged(self.who, self.model, self.fn, batch)
        return outcomes.pop()

    def evaluate(self, batch: Batch) -> Outcome:
        """Trace a forward pass with every module that it reaches in eval mode, and change none."""
        modules = modules_among(Scope([self.model, self.fn, batch]).entries)
        before = snapshot_of_data(modules)
        try:
            for module in modules:
                if module.training:
                    module.eval()
            # A metric may be a buffer, which is about to be put back.
            values = self._checked_call(batch, "weight in eval mode")
            loss, weight, metrics = trees.map_leaves(_own_handle, values)
            return Outcome(loss, weight, metrics, [], [({}, [])])
        finally:
            key = alias(random_key())
            before.restore()
            set_random_key(key)

    def _checked_call(self, batch: Batch, check: Check) -> tuple[mx.array, Any, Any]:
        if check not in self.checks.due:
            return self._call(batch)
        learned = learned_weights(self.model)
        loss, weight, metrics = self._call(batch)
        if isinstance(weight, mx.array) and not vouches_for_weight(metrics):
            refuse_metric(loss, weight, learned, self.who)
        self.checks.due.remove(check)
        return loss, weight, metrics

    def _call(self, batch: Batch) -> tuple[mx.array, Any, Any]:
        result = self.fn(self.model, *batch[0], **batch[1])
        parts = list(result) if isinstance(result, (tuple, list)) else [result]
        if not 1 <= len(parts) <= 3:
            raise ValueError(f"{self.who} {_RETURNS}, but gave {len(parts)} values.")
        loss, (weight, metrics) = parts[0], [*parts, None, None][1:3]
        if not is_float(loss) or loss.size != 1:
            raise ValueError(
                f"{self.who} {_RETURNS}, with a scalar mean loss, but the loss is {_show(loss)}. "
                "Reduce it with mean()."
            )
        is_number = isinstance(weight, numbers.Real) or getattr(weight, "size", 0) == 1
        if weight is not None and not is_number:
            raise ValueError(
                f"{self.who} {_RETURNS}, with one number as the weight, but it is {_show(weight)}. "
                "Put other outputs third, and None second to count by rows."
            )
        if metrics is not None:
            metrics = trees.map_leaves(lambda value: _metric(value, self.who), metrics)
        return as_scalar(loss), weight, metrics


def vouches_for_weight(metrics: Any) -> bool:
    """Tell whether a loss gave ``(loss, weight, {})``, which says that the weight is meant."""
    return isinstance(metrics, dict) and not metrics


def _own_handle(leaf: Any) -> Any:
    return alias(leaf) if isinstance(leaf, mx.array) else leaf


def _metric(value: Any, who: str) -> mx.array:
    if isinstance(value, mx.array):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{who} A metric is {_show(value)}. Use numbers or arrays.")
    return mx.array(float(value))


def _show(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return type(value).__name__
