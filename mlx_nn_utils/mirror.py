"""The twin of the Ruby gem's ``MLX::NN::Utils``."""

import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn

from . import trees
from .distributed.buckets import Bucket, fill_buckets, reduce_buckets, require_array


class AveragingFallbackWarning(RuntimeWarning):
    """:func:`average_gradients` failed, and returned this rank's own gradients."""


def value_and_grad(model: nn.Module, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    def traced(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        model.update(params)
        value = fn(*args, **kwargs)
        return value[0] if isinstance(value, (list, tuple)) and value else value, value

    @wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        params = model.trainable_parameters()
        if not contains_array_leaf(params):
            return fn(*args, **kwargs), {}
        (_, value), gradients = mx.value_and_grad(traced)(params, *args, **kwargs)
        return value, gradients

    return wrapped


def checkpoint(module, fn=None):
    return nn.utils.checkpoint(module, fn)


def checkpoint_block(module):
    return partial(checkpoint, module)


def average_gradients(
    gradients: Any,
    group: Any = None,
    *,
    all_reduce_size: int | None = 32 * 1024**2,
    communication_type: mx.Dtype | None = None,
    communication_stream: mx.Stream | mx.Device | None = None,
    on_error: Literal["warn", "raise"] = "warn",
) -> Any:
    """Average a tree of gradients over the ranks of a group, bit for bit as the gem does.

    Nothing is evaluated. For training, :class:`GradientAverager` is faster and safer.

    Args:
        gradients: A tree of arrays.
        group: The ranks to average over; all of them by default. Any other object with a
            ``size`` only supplies the divisor.
        all_reduce_size: Leaves share a reduction until their bytes on the wire reach this.
            With 0 or less, None, or leaves of mixed dtype, each leaf has its own.
        communication_type: The dtype on the wire.
        communication_stream: The stream for the reductions.
        on_error: If the reductions cannot be built, ``"warn"`` returns ``gradients`` itself
            with an :class:`AveragingFallbackWarning`, and ``"raise"`` raises.

    Returns:
        A tree of the same structure. On one rank, ``gradients`` itself.

    Example:
        >>> gradients = {"w": mx.ones(2)}
        >>> average_gradients(gradients) is gradients  # one process
        True
    """
    if on_error not in ("warn", "raise"):
        raise ValueError(f'[average_gradients] on_error must be "warn" or "raise": {on_error!r}.')
    try:
        return _average(gradients, group, all_reduce_size, communication_type, communication_stream)
    except Exception as error:
        if on_error == "raise":
            raise
        warnings.warn(
            f"[average_gradients] The gradients were not averaged. {type(error).__name__}: "
            f'{error} Pass on_error="raise" to stop here instead.',
            AveragingFallbackWarning,
            stacklevel=2,
        )
        return gradients


def _average(tree: Any, group: Any, limit: int | None, wire: mx.Dtype | None, stream: Any) -> Any:
    group = mx.distributed.init() if group is None else group
    size: Any = getattr(group, "size", 1)
    size = size() if callable(size) else size
    if size == 1:
        return tree
    ranks = group if isinstance(group, mx.distributed.Group) else None

    def average(x: mx.array) -> mx.array:
        dtype = require_array(x).dtype
        x = x if wire is None else x.astype(wire)
        return mx.divide(mx.distributed.all_sum(x, group=ranks, stream=stream).astype(dtype), size)

    if limit is None or int(limit) <= 0:
        return trees.map_leaves(average, tree)
    leaves = [require_array(leaf) for leaf in trees.leaves(tree)]
    if not leaves:
        return tree
    buckets = _plan(leaves, limit, wire)
    return trees.with_leaves(tree, reduce_buckets(leaves, buckets, partial(map, average)))


def _plan(leaves: list[mx.array], limit: int, wire: mx.Dtype | None) -> list[Bucket]:
    dtype = leaves[0].dtype
    if any(leaf.dtype != dtype for leaf in leaves):
        return [[i] for i in range(len(leaves))]
    itemsize = (dtype if wire is None else wire).size
    return fill_buckets(enumerate(leaf.size * itemsize for leaf in leaves), limit)


def contains_array_leaf(tree: Any) -> bool:
    """Tell whether a tree of dicts, lists and tuples holds an array. A module does not count.

    Example:
        >>> contains_array_leaf({"layers": [{}, {"w": mx.ones(2)}]})
        True
        >>> contains_array_leaf({"layers": [{}, {}]})
        False
    """
    return any(isinstance(leaf, mx.array) for leaf in trees.leaves(tree))
