"""Slicing trees of arrays along their first axis."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from . import trees

_MAX_WAYS = 10
"""Beyond this ``mx.split`` slices, and each piece gets a gradient of the whole array's size."""


def count_rows(tree: Any, who: str) -> int:
    """Give the length that the arrays of ``tree`` share along their first axis.

    Raises:
        ValueError: If they have none. The message starts with ``who``.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for path, leaf in trees.named_leaves(tree):
        if _has_rows(leaf):
            shapes[path] = leaf.shape
        elif getattr(leaf, "ndim", 0):
            raise TypeError(
                f"{who} must hold MLX arrays, but {path or 'the root'} is "
                f"{type(leaf).__name__}. Convert it with mx.array()."
            )
    lengths = {shape[0] for shape in shapes.values()}
    if len(lengths) != 1:
        raise ValueError(
            f"{who} must hold MLX arrays of one length along the first axis, but "
            + (f"the shapes are {shapes}." if shapes else "there is no array with an axis.")
        )
    return lengths.pop()


def split_rows(tree: Any, starts: Sequence[int]) -> list[Any]:
    """Cut ``tree`` before each of ``starts``. Scalars and other leaves go into every piece."""
    columns = [
        _split(leaf, starts) if _has_rows(leaf) else [leaf] * (len(starts) + 1)
        for leaf in trees.leaves(tree)
    ]
    return [trees.with_leaves(tree, piece) for piece in zip(*columns, strict=True)]


def _split(array: mx.array, starts: Sequence[int]) -> list[mx.array]:
    if len(starts) < _MAX_WAYS:
        return list(mx.split(array, list(starts))) if starts else [array]
    width = len(starts) // _MAX_WAYS + 1
    outer = list(starts[width - 1 :: width])
    pieces = []
    for i, (part, offset) in enumerate(zip(mx.split(array, outer), [0, *outer], strict=True)):
        pieces += _split(part, [s - offset for s in starts[i * width : (i + 1) * width - 1]])
    return pieces


def unstack(array: mx.array) -> list[mx.array]:
    """List the rows of ``array``."""
    return [row.squeeze(0) for row in split_rows(array, range(1, array.shape[0]))]


def require_count(value: Any, who: str) -> None:
    """Raise unless ``value`` is a whole number of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{who} must be a whole number of at least 1, but is {value!r}.")


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, mx.array) and leaf.ndim > 0
