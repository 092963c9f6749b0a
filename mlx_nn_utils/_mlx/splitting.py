"""Slicing arrays and trees of them, with gradients of each piece's own size."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .. import trees
from ..precision import float64_safe
from ..rows import has_rows

_MAX_WAYS = 10
"""Beyond this ``mx.split`` slices, and each piece gets a gradient of the whole array's size."""


def split_rows(tree: Any, starts: Sequence[int]) -> list[Any]:
    """Cut ``tree`` before each of ``starts``. Scalars and other leaves go into every piece."""
    columns = [
        split(leaf, starts) if has_rows(leaf) else [leaf] * (len(starts) + 1)
        for leaf in trees.leaves(tree)
    ]
    return [trees.with_leaves(tree, piece) for piece in zip(*columns, strict=True)]


@float64_safe
def split(array: mx.array, starts: Sequence[int], axis: int = 0) -> list[mx.array]:
    """Cut ``array`` before each of ``starts``."""
    if len(starts) < _MAX_WAYS:
        return list(mx.split(array, list(starts), axis)) if starts else [array]
    width = len(starts) // _MAX_WAYS + 1
    outer = list(starts[width - 1 :: width])
    pieces = []
    parts = mx.split(array, outer, axis)
    for i, (part, offset) in enumerate(zip(parts, [0, *outer], strict=True)):
        pieces += split(part, [s - offset for s in starts[i * width : (i + 1) * width - 1]], axis)
    return pieces


@float64_safe
def unstack(array: mx.array) -> list[mx.array]:
    """List the rows of ``array``."""
    return [row.squeeze(0) for row in split_rows(array, range(1, array.shape[0]))]
