"""The right answers for the ledger, computed without `mlx_nn_utils`.

The Python runner loads this in the library's place. A checkpoint is the plain call, and an
average is NumPy's mean of the leaves gathered from every rank.
"""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn.utils
import numpy as np
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten, tree_map

value_and_grad = mlx.nn.utils.value_and_grad


def checkpoint(module: Any, fn: Any = None) -> Any:
    """Returns the callable as it is."""
    return module if fn is None else fn


def checkpoint_block(module: Any) -> Callable[[Any], Any]:
    """Returns a decorator that changes nothing."""
    return lambda block: block


def contains_array_leaf(tree: Any) -> bool:
    """Looks for an array in plain lists and dicts."""
    leaves = dict(tree_flatten(tree, is_leaf=lambda node: isinstance(node, Module)))
    return any(isinstance(leaf, mx.array) for leaf in leaves.values())


def average_gradients(gradients: Any, group: Any = None, **_transport: Any) -> Any:
    """Averages float32 leaves over a real group. Buckets and streams do not change a mean."""

    def mean(leaf: mx.array) -> mx.array:
        gathered = np.array(mx.distributed.all_gather(leaf[None], group=group))
        return mx.array(gathered.mean(axis=0, dtype=np.float64).astype(np.float32))

    return tree_map(mean, gradients)
