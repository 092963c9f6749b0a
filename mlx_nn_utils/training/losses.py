"""Calling the user's loss on one piece of a batch, with or without its gradients."""

import numbers
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, random_key, set_random_key
from .._mlx.nodes import passthrough
from ..modules.parameters import swapped_parameters
from ..modules.ties import Trainable, Weights
from ..policies import Policy
from ..precision import as_scalar, is_float, multiply
from ..state.entries import modules_among
from ..state.scope import Scope
from ..state.snapshot import snapshot_of_data
from .advice import Advice
from .batches import Batch, split_batch
from .recomputing import recomputing

_RETURNS = "loss_fn must return loss, (loss, weight) or (loss, weight, metrics)"


class Means(NamedTuple):
    """The quantities that pieces and ranks average by their weight."""

    loss: mx.array
    metrics: Any
    gradients: Weights


class Outcome(NamedTuple):
    """What a piece gave."""

    means: Means
    weight: Any
    """The loss's second value, or None."""
    has_metrics: bool


class Seed(NamedTuple):
    """What the loss is multiplied by before it is differentiated."""

    factors: list[mx.array]
    share: Callable[[Any], mx.array] | None
    """Gives one more factor from this rank's weight."""


def differentiate(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    policy: Policy | None,
    tied: bool,
    seed: Seed,
    in_order: bool,
    advice: Advice,
    planned: Callable[[], AbstractContextManager[Any]],
    batch: Batch,
) -> Outcome:
    """Compute one piece, within ``planned()``. A tied weight gets the sum of its gradients.

    With ``in_order``, the gradients are listed as the backward pass reaches them.
    """
    trainable = Trainable(model, tied)
    reached: list[str] = []

    def loss_at(values: Weights) -> tuple[mx.array, mx.array, Any, Any]:
        if in_order:
            values = {n: passthrough([x, partial(reached.append, n)])[0] for n, x in values.items()}
        params = trainable.tree_of(values)
        with swapped_parameters(model, params), recomputing(model, policy, advice), planned():
            loss, weight, metrics = _unpack(loss_fn(model, *batch[0], **batch[1]), advice.who)
        factors = list(seed.factors)
        if seed.share:
            rows = split_batch(batch, 1, advice.who)[0].rows
            factors.append(seed.share(rows if weight is None else weight))
        return reduce(multiply, factors, loss), loss, weight, metrics

    (_, loss, weight, metrics), gradients = (
        mx.value_and_grad(loss_at)(trainable.weights) if trainable.weights else (loss_at({}), {})
    )
    return _outcome(loss, weight, metrics, {n: gradients[n] for n in [*reached, *gradients]})


def evaluate(model: nn.Module, loss_fn: Callable[..., Any], who: str, batch: Batch) -> Outcome:
    """Compute one piece with every module that it reaches in eval mode, and change none."""
    modules = modules_among(Scope([model, loss_fn, batch]).entries)
    before = snapshot_of_data(modules)
    try:
        for module in modules:
            if module.training:
                module.eval()
        result = _unpack(loss_fn(model, *batch[0], **batch[1]), who)
        # A metric may be a buffer, which is about to be put back.
        loss, weight, metrics = trees.map_leaves(_own_handle, result)
        return _outcome(loss, weight, metrics, {})
    finally:
        key = alias(random_key())
        before.restore()
        set_random_key(key)


def _own_handle(leaf: Any) -> Any:
    return alias(leaf) if isinstance(leaf, mx.array) else leaf


def _outcome(loss: mx.array, weight: Any, metrics: Any, gradients: Weights) -> Outcome:
    means = Means(loss, {} if metrics is None else metrics, gradients)
    return Outcome(means, weight, metrics is not None)


def _unpack(result: Any, who: str) -> tuple[mx.array, Any, Any]:
    parts = list(result) if isinstance(result, (tuple, list)) else [result]
    if not 1 <= len(parts) <= 3:
        raise ValueError(f"{who} {_RETURNS}, but gave {len(parts)} values.")
    loss, (weight, metrics) = parts[0], [*parts, None, None][1:3]
    if not is_float(loss) or loss.size != 1:
        raise ValueError(
            f"{who} {_RETURNS}, with a scalar mean loss, but the loss is {_show(loss)}. "
            "Reduce it with mean()."
        )
    if not (weight is None or isinstance(weight, numbers.Real) or getattr(weight, "size", 0) == 1):
        raise ValueError(
            f"{who} {_RETURNS}, with one number as the weight, but it is {_show(weight)}. "
            "Put other outputs third, and None second to count by rows."
        )
    if metrics is not None:
        metrics = trees.map_leaves(lambda value: _metric(value, who), metrics)
    return as_scalar(loss), weight, metrics


def _metric(value: Any, who: str) -> mx.array:
    if isinstance(value, mx.array):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{who} A metric is {_show(value)}. Use numbers or arrays.")
    # An operation, since MLX 0.30.6 fails to compile an output that equals another constant.
    return mx.full((), float(value))


def _show(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return type(value).__name__
