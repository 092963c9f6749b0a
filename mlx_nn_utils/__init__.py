"""Training utilities for MLX whose gradients are those of the plain computation."""

from .mirror import (
    AveragingFallbackWarning,
    average_gradients,
    checkpoint,
    checkpoint_block,
    contains_array_leaf,
    value_and_grad,
)
from .trees import merge, partition

__all__ = [
    "AveragingFallbackWarning",
    "average_gradients",
    "checkpoint",
    "checkpoint_block",
    "contains_array_leaf",
    "merge",
    "partition",
    "value_and_grad",
]
