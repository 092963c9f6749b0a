"""Packing leaves into buckets, so that many small arrays share one reduction."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import mlx.core as mx

from ..precision import float64_safe

Bucket = list[int]
"""The positions of the leaves that travel together."""


def fill_buckets(sizes: Iterable[tuple[int, int]], limit: float) -> list[Bucket]:
    """Fill buckets in order from ``(position, bytes)``; each closes once it reaches ``limit``."""
    buckets: list[Bucket] = [[]]
    filled = 0
    for position, size in sizes:
        buckets[-1].append(position)
        filled += size
        if filled >= limit:
            buckets.append([])
            filled = 0
    return [bucket for bucket in buckets if bucket]


def reduce_buckets(
    leaves: Sequence[mx.array], buckets: Sequence[Bucket], reduce: Callable[[mx.array], mx.array]
) -> list[mx.array]:
    """Pack, reduce and unpack each bucket, and give the results in leaf order.

    A bucket of one leaf is that leaf, not a copy of it.
    """
    results = list(leaves)
    for bucket in buckets:
        parts = _reduce_together([leaves[i] for i in bucket], reduce)
        for i, part in zip(bucket, parts, strict=True):
            results[i] = part
    return results


@float64_safe
def _reduce_together(
    members: list[mx.array], reduce: Callable[[mx.array], mx.array]
) -> list[mx.array]:
    if len(members) == 1:
        return [reduce(members[0])]
    ends = list(accumulate(member.size for member in members))
    parts = mx.split(reduce(mx.concatenate(members, axis=None)), ends[:-1])
    return [part.reshape(member.shape) for part, member in zip(parts, members, strict=True)]
