"""The synthetic models that several benchmarks share."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn


def transformer(layers: int, width: int) -> nn.TransformerEncoder:
    """Make an evaluated stack of transformer layers."""
    mx.random.seed(0)
    model = nn.TransformerEncoder(layers, width, num_heads=4)
    mx.eval(model.parameters())
    return model


def normal(*shape: int) -> mx.array:
    """Make an evaluated random array."""
    array = mx.random.normal(shape)
    mx.eval(array)
    return array


def layers_loss(layers: Sequence[Callable[..., Any]], x: mx.array) -> mx.array:
    """Run ``layers`` in order, and give the mean square of the result."""
    for layer in layers:
        x = layer(x, None)
    return x.square().mean()
