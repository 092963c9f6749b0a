"""Telling a loss's weight from a metric in its place.

A metric is computed from the model's outputs. A weight is computed from the batch; or else, as the
count of confident rows is, the loss is divided by it.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.graphs import Graph
from ..._mlx.handles import alias
from ...modules.parameters import swapped_parameters
from ...precision import float64_safe, is_float
from ...state.snapshot import Snapshot
from .checks import can_be_undone

_TRIES = 3


def learned_weights(model: nn.Module) -> list[mx.array]:
    """List the trainable weights; or the matrices of a model that is all frozen."""
    found = trees.leaves(model.trainable_parameters())
    return list(map(alias, found or [x for x in trees.leaves(model.parameters()) if x.ndim > 1]))


def refuse_metric(loss: mx.array, weight: mx.array, learned: list[mx.array], who: str) -> None:
    """Raise if the graph shows that ``weight`` is a metric."""
    graph = Graph([weight, *learned])
    if graph.sources([graph.value_of(weight)]).isdisjoint(map(graph.value_of, learned)):
        return
    graph = Graph([weight, loss])
    used = [graph.operations[value] for value in graph.sources([graph.value_of(loss)])]
    divisors = [operation.inputs[1] for operation in used if operation.kind == "Divide"]
    if graph.value_of(weight) not in graph.sources(divisors):
        raise _metric_error(who)


def refuse_metric_by_trial(
    model: nn.Module, weigh: Callable[[], Any], before: Snapshot, who: str
) -> None:
    """Raise if a weight that is a Python number, and so has no graph, changes with the model."""

    def weight_with(parameters: Any) -> Any:
        try:
            with swapped_parameters(model, parameters):
                return weigh()
        finally:
            before.restore(generators=True)

    if before.unrepeatable or not can_be_undone(before):
        return
    own = model.trainable_parameters()
    try:
        weights = {weight_with(own), *(weight_with(_made_up(own, i)) for i in range(_TRIES))}
    except Exception:  # A loss need not work on made-up weights.
        return
    if len(weights) > 1:
        raise _metric_error(who)


def _made_up(parameters: Any, seed: int) -> Any:
    @float64_safe
    def like(x: mx.array) -> mx.array:
        key = mx.random.key(seed)
        return mx.random.normal(x.shape, key=key).astype(x.dtype) if is_float(x) else x

    return trees.map_leaves(like, parameters)


def _metric_error(who: str) -> ValueError:
    return ValueError(
        f"{who} loss_fn's second value is computed from the model's outputs, as a metric is. But "
        "that place is for the weight: what the loss is a mean over, such as a count of tokens. "
        'Return (loss, None, {"name": metric}) for a metric, or (loss, weight, {}) if it really '
        "is the weight."
    )
