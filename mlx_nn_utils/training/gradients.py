"""The loss and gradients of a batch, in as many pieces as asked."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import random_key
from .._mlx.splitting import split_rows
from ..modules.parameters import swapped_parameters
from ..modules.ties import Weights, replace_weights, trainable_weights
from ..policies import Policy
from ..precision import float64_safe, is_float, widen, zeros_like
from ..rows import count_rows
from ..state.walk import Walk
from .recomputing import recomputing

_RETURNS = "loss_fn must return loss, (loss, weight) or (loss, weight, metrics)"


class Means(NamedTuple):
    """The quantities that pieces and ranks average by their weight."""

    loss: mx.array
    metrics: Any
    gradients: Weights


Piece = Callable[[tuple[Any, ...]], tuple[Means, Any]]
"""Gives the means of a batch, and the weight that the loss gave it or None."""


def differentiate(
    model: nn.Module, loss_fn: Callable[..., Any], policy: Policy | None, batch: tuple[Any, ...]
) -> tuple[Means, Any]:
    """Compute one piece. A tied weight gets one gradient, the sum over its uses."""
    weights = trainable_weights(model)

    def loss_at(values: Weights) -> tuple[mx.array, Any, Any]:
        params = replace_weights(model.parameters(), weights, values)
        with swapped_parameters(model, params), recomputing(model, policy):
            return _unpack(loss_fn(model, *batch))

    (loss, weight, metrics), gradients = (
        mx.value_and_grad(loss_at)(dict(weights)) if weights else (loss_at({}), {})
    )
    return Means(loss, metrics, gradients), weight


def _unpack(result: Any) -> tuple[mx.array, Any, Any]:
    parts = list(result) if isinstance(result, (tuple, list)) else [result]
    if not 1 <= len(parts) <= 3:
        raise ValueError(f"[make_train_step] {_RETURNS}, but gave {len(parts)} values.")
    loss = parts[0]
    weight, metrics = [*parts, None, None][1:3]
    if not is_float(loss) or loss.size != 1:
        raise ValueError(
            f"[make_train_step] {_RETURNS}, with a scalar mean loss, but the loss is "
            f"{_show(loss)}. Reduce it with mean()."
        )
    if not (weight is None or isinstance(weight, numbers.Real) or getattr(weight, "size", 0) == 1):
        raise ValueError(
            f"[make_train_step] {_RETURNS}, with one number as the weight, but it is "
            f"{_show(weight)}. Put other outputs third, and None second to count by rows."
        )
    return loss.reshape(()), weight, trees.map_leaves(_metric, {} if metrics is None else metrics)


def _metric(value: Any) -> mx.array:
    if isinstance(value, mx.array):
        return value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"[make_train_step] A metric is {_show(value)}. Use numbers or arrays.")
    return mx.array(float(value))


def _show(value: Any) -> str:
    if isinstance(value, mx.array):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    return type(value).__name__


def accumulate(
    piece: Piece, model: nn.Module, batch: tuple[Any, ...], count: int
) -> tuple[Means, float]:
    """Give the means over ``batch`` and its weight, from up to ``count`` pieces.

    The last piece is left unevaluated, so that averaging can overlap its backward pass.
    """
    pieces = _split(batch, count)
    sums: Any = None
    total = 0.0
    for part in pieces:
        mx.eval(sums, model.state, random_key())
        means, given = piece(part)
        weight = _weight(given, part)
        total += weight
        if weight == 0:  # Its means are 0 / 0.
            means = trees.map_leaves(zeros_like, means)
        if len(pieces) == 1:
            return means, total
        sums = _added(sums, means, weight)
        del means  # Held on to, the piece's gradients would outlive their addition.
    return trees.map_leaves(float64_safe(lambda x: x / (total or 1)), sums), total


def _added(sums: Means | None, means: Means, weight: float) -> Any:
    terms = trees.map_leaves(float64_safe(lambda x: widen(x) * weight), means)
    if sums is None:
        return terms

    @float64_safe
    def add(path: str, pair: list[mx.array]) -> mx.array:
        if pair[0].shape != pair[1].shape:
            raise ValueError(
                f"[make_train_step] A metric has the shapes {pair[0].shape} and {pair[1].shape} "
                "in two micro-batches. Reduce it to a mean over the rows."
            )
        return pair[0] + pair[1]

    return trees.zip_map(add, [sums, terms], "[make_train_step] The metrics of all micro-batches")


def _split(batch: tuple[Any, ...], count: int) -> list[Any]:
    if count == 1:
        return [batch]
    rows = count_rows(batch, "[make_train_step] To be split into micro_batches, the batch")
    count = min(count, rows)
    return split_rows(batch, [i * rows // count for i in range(1, count)])


def _weight(given: Any, batch: tuple[Any, ...]) -> float:
    if given is None:
        arrays = (x for x in Walk([batch]).arrays if x.ndim)
        return float(next((x.shape[0] for x in arrays), 1))
    weight = float(given)
    if not 0 <= weight < math.inf:
        raise ValueError(
            f"[make_train_step] loss_fn gave the weight {weight}. The second value must be what "
            "the loss is a mean over, such as a count of tokens; metrics come third."
        )
    return weight
