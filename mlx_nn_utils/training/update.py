"""Clipping the gradients and applying the optimizer."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from ..distributed.buckets import fill_buckets
from ..modules.ties import Weights, replace_weights, trainable_weights
from ..precision import widen

_SHARDED = (
    *(nn.AllToShardedLinear, nn.QuantizedAllToShardedLinear),
    *(nn.ShardedToAllLinear, nn.QuantizedShardedToAllLinear),
)


def sharded_layers(model: nn.Module) -> list[tuple[str, Any]]:
    """List the layers of which each rank holds another part, with their paths."""
    return [(path, m) for path, m in model.named_modules() if isinstance(m, _SHARDED)]


def gradient_norm(gradients: Weights, model: nn.Module, sharded: list[tuple[str, Any]]) -> mx.array:
    """Give the norm of all gradients in float32, with the same bits on every rank."""
    parts = {
        id(array)
        for _, layer in sharded
        for name, array in layer.items()
        if name != "bias" or isinstance(layer, _SHARDED[:2])
    }
    split = (
        {n for n, array in trainable_weights(model).items() if id(array) in parts}
        if parts
        else set()
    )
    squares = _sum_of_squares([gradients[name] for name in sorted(gradients.keys() - split)])
    if split:
        own_part = _sum_of_squares([gradients[name] for name in sorted(split)])
        squares += mx.distributed.all_sum(own_part, group=sharded[0][1].group)
    return mx.sqrt(squares)


def _sum_of_squares(arrays: list[mx.array]) -> mx.array:
    """Evaluate in parts: at once, MLX would hold the squares of all arrays."""
    sizes = [x.size for x in arrays]
    sums = []
    for part in fill_buckets(enumerate(sizes), max(sum(sizes) / 32, 2**20)):
        sums.append(mx.stack([_squared_norm(arrays[i]) for i in part]).sum())
        mx.eval(sums[-1])
    return mx.stack(sums).sum() if sums else mx.array(0.0)


def _squared_norm(x: mx.array) -> mx.array:
    x = widen(mx.abs(x) if x.dtype == mx.complex64 else x).square()
    while x.ndim:  # An axis at a time: on the CPU, one sum of 30 million terms is 13% short.
        x = x.sum(0)
    return x.astype(mx.float32)


def apply_gradients(
    model: nn.Module, optimizer: Optimizer, gradients: Weights, scale: mx.array | None
) -> None:
    """Update the model with ``gradients`` times ``scale``, and keep tied weights tied."""
    weights = trainable_weights(model)
    params = model.parameters()
    scaled = {
        name: (g if scale is None else g * scale).astype(weights[name].dtype)
        for name, g in gradients.items()
    }
    optimizer.update(model, replace_weights(model.trainable_parameters(), weights, scaled))
    updated = dict(trees.named_leaves(model.parameters()))
    model.update(replace_weights(params, weights, updated))


def evaluate_update(model: nn.Module, optimizer: Optimizer) -> None:
    """Evaluate in four parts: at once, MLX would hold the old and new optimizer state whole."""
    weights = trees.leaves(model.trainable_parameters())
    for part in range(3):
        mx.eval(weights[part * len(weights) // 4 : (part + 1) * len(weights) // 4])
    mx.eval(model.state, optimizer.state)
