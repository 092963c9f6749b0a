"""The twin of the Ruby gem's ``MLX::NN::Utils``."""

import warnings
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Literal

import mlx.core as mx
import mlx.nn as nn

from . import trees
from .distributed.buckets import Bucket, fill_buckets, reduce_buckets
from .modules.parameters import swapped_parameters
from .policies import Policy, nothing_saveable
from .recompute.remat import remat


class AveragingFallbackWarning(RuntimeWarning):
    """:func:`average_gradients` failed, and returned this rank's own gradients."""


def value_and_grad(model: nn.Module, fn: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Make a function that gives ``fn``'s value and its gradient for the trainable parameters.

    ``fn`` returns a scalar, or a tuple or list that starts with one. While the model has no
    trainable array, the result is ``fn``'s own, unchecked, and ``{}``.

    Example:
        >>> model = nn.Linear(2, 1, bias=False)
        >>> _, gradients = value_and_grad(model, lambda x: model(x).sum())(mx.array([3.0, 4.0]))
        >>> gradients["weight"].tolist()
        [[3.0, 4.0]]
    """

    def traced(params: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        with swapped_parameters(model, params):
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


def checkpoint(
    module: nn.Module, fn: Callable[..., Any] | None = None, *, policy: Policy = nothing_saveable
) -> Callable[..., Any]:
    """Make a function that calls ``fn``, or else ``module``, and recomputes it in backward.

    This is :func:`remat` with ``params=module``. The result is a plain function: to checkpoint a
    layer that stays in its model, use :func:`checkpoint_inplace`.
    """
    return remat(module if fn is None else fn, params=module, policy=policy)


def checkpoint_block(
    module: nn.Module, *, policy: Policy = nothing_saveable
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """:func:`checkpoint` as a decorator: Ruby's ``checkpoint(mod) { |x| ... }``.

    Example:
        >>> layer = nn.Linear(2, 2)
        >>> @checkpoint_block(layer)
        ... def residual(x):
        ...     return x + layer(x)
        >>> residual(mx.ones(2)).shape
        (2,)
    """
    return partial(checkpoint, module, policy=policy)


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
        dtype = _array(x).dtype
        x = x if wire is None else x.astype(wire)
        return mx.divide(mx.distributed.all_sum(x, group=ranks, stream=stream).astype(dtype), size)

    if limit is None or int(limit) <= 0:
        return trees.map_leaves(average, tree)
    leaves = [_array(leaf) for leaf in trees.leaves(tree)]
    if not leaves:
        return tree
    buckets = _plan(leaves, limit, wire)
    return trees.with_leaves(tree, reduce_buckets(leaves, buckets, average))


def _array(leaf: Any) -> mx.array:
    if not isinstance(leaf, mx.array):
        raise TypeError(f"A leaf is {type(leaf).__name__}, but only MLX arrays can be averaged.")
    return leaf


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
