"""Counting the rows of a tree of arrays."""

from typing import Any

import mlx.core as mx

from . import trees


class Common:
    """Base of what a batch may hold beside its rows.

    Its arrays are never split, and choose no plan. A ``shape`` of its own does.
    """


def count_rows(tree: Any, who: str) -> int:
    """Give the length that the arrays of ``tree`` share along their first axis.

    Raises:
        ValueError: If they have none. The message starts with ``who``.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    for path, leaf in trees.named_leaves(tree):
        if has_rows(leaf):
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


def require_count(value: Any, who: str) -> None:
    """Raise unless ``value`` is a whole number of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 1:
        raise ValueError(f"{who} must be a whole number of at least 1, but is {value!r}.")


def has_rows(leaf: Any) -> bool:
    """Tell whether ``leaf`` is an array with an axis."""
    return isinstance(leaf, mx.array) and leaf.ndim > 0
