"""Packing leaves into buckets, so that many small arrays share one reduction."""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate

import mlx.core as mx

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
    leaves: Sequence[mx.array],
    buckets: Sequence[Bucket],
    reduce: Callable[[Iterable[mx.array]], Iterable[mx.array]],
) -> list[mx.array]:
    """Pack each bucket, pass all of them through ``reduce``, and unpack them in leaf order.

    A bucket of one leaf is that leaf, not a copy of it.
    """
    packed = (
        leaves[bucket[0]] if len(bucket) == 1 else mx.concatenate([leaves[i] for i in bucket], None)
        for bucket in buckets
    )
    results = list(leaves)
    for bucket, reduced in zip(buckets, reduce(packed), strict=True):
        if len(bucket) == 1:
            results[bucket[0]] = reduced
            continue
        ends = list(accumulate(leaves[i].size for i in bucket))
        for i, part in zip(bucket, mx.split(reduced, ends[:-1]), strict=True):
            results[i] = part.reshape(leaves[i].shape)
    return results
