"""Sums over many large arrays: the gradient's norm, and whether an update is finite."""

from collections.abc import Callable

import mlx.core as mx

from .._mlx.limits import ceiling
from ..distributed.buckets import Bucket, fill_buckets
from ..modules.ties import Weights
from ..precision import widen
from .parted import Parted

_PARTS, _LEAST_PART = 32, 2**21


def gradient_norm(gradients: Weights, parted: Parted) -> mx.array:
    """Give the norm of all gradients in float32, with the same bits on every rank."""
    split = parted.names() & gradients.keys()
    squares = sum_of_squares([gradients[name] for name in sorted(gradients.keys() - split)])
    if split:
        own_part = sum_of_squares([gradients[name] for name in sorted(split)])
        squares += mx.distributed.all_sum(own_part, group=parted.group)
    return mx.sqrt(squares)


def in_parts(sizes: list[int]) -> list[Bucket]:
    """Group positions so that temporaries of one group are small beside all the arrays."""
    least = _LEAST_PART if ceiling.get() is None else 1
    return fill_buckets(enumerate(sizes), max(sum(sizes) / _PARTS, least))


def largest_part(sizes: list[int]) -> int:
    """Give the size of the largest of those groups."""
    return max((sum(sizes[i] for i in part) for part in in_parts(sizes)), default=0)


def sum_of_all(arrays: list[mx.array], term: Callable[[mx.array], mx.array]) -> mx.array:
    """Add up ``term`` of all entries, in float32.

    Matrices are summed an axis at a time. On the CPU that is twice as fast, and one sum of 30
    million terms would be 13% short.
    """
    real = [mx.abs(x) if x.dtype == mx.complex64 else x for x in arrays]
    vectors = [x if x.ndim else x[None] for x in real if x.ndim < 2]
    columns = [term(widen(mx.concatenate(vectors)))] if vectors else []
    for x in real:
        if x.ndim >= 2:
            x = term(widen(x))
            while x.ndim > 1:
                x = x.sum(0)
            columns.append(x)
    return mx.concatenate(columns).sum().astype(mx.float32)


def sum_of_squares(arrays: list[mx.array]) -> mx.array:
    """Evaluate in parts: at once, MLX would hold the squares of all arrays."""
    total = mx.array(0.0)
    for part in in_parts([x.size for x in arrays]):
        total = total + sum_of_all([arrays[i] for i in part], mx.square)
        mx.eval(total)
    return total
