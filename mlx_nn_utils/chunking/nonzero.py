"""Statistics over the non-zero entries, for gradients of losses that each touch a part."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ..precision import float64_safe, is_float

_ROUNDING = 1e-6
"""A spread below this share of the largest entry is float32 rounding, not signal."""

_Axis = int | tuple[int, ...] | None


@float64_safe
def nonzero_mean(gradients: mx.array | Sequence[mx.array], axis: _Axis = 0) -> mx.array:
    """Take the mean along ``axis`` over the non-zero entries; 0 where there are none.

    Args:
        gradients: An array, or a list of arrays to stack.
        axis: The axis or axes to reduce; None for all.

    Example:
        >>> nonzero_mean([mx.array([2.0, 0.0, 0.0]), mx.array([4.0, 5.0, 0.0])]).tolist()
        [3.0, 5.0, 0.0]
    """
    x, dtype = _prepared(gradients, "nonzero_mean")
    return (x.sum(axis) / mx.maximum((x != 0).sum(axis), 1)).astype(dtype)


@float64_safe
def nonzero_scale(gradients: mx.array | Sequence[mx.array], axis: _Axis = None) -> mx.array:
    """Divide by the population standard deviation of the non-zero entries.

    Where those are all alike, or there are none, the entries stay as they are.

    Args:
        gradients: An array, or a list of arrays to stack.
        axis: The axis or axes to take the deviation along; None for all.

    Example:
        >>> nonzero_scale(mx.array([0.0, 4.0, 8.0])).tolist()
        [0.0, 2.0, 4.0]
    """
    x, dtype = _prepared(gradients, "nonzero_scale")
    if x.size == 0:
        return x.astype(dtype)
    present = x != 0
    count = mx.maximum(present.sum(axis, keepdims=True), 1)
    # In units of the largest entry, squares neither overflow nor vanish.
    largest = mx.stop_gradient(mx.abs(x).max(axis, keepdims=True))
    unit = x / mx.where(largest > 0, largest, 1)
    deviation = mx.where(present, unit - unit.sum(axis, keepdims=True) / count, 0)
    variance = deviation.square().sum(axis, keepdims=True) / count
    spread = variance > _ROUNDING**2
    return mx.where(spread, unit / mx.sqrt(mx.where(spread, variance, 1)), x).astype(dtype)


def _prepared(gradients: mx.array | Sequence[mx.array], who: str) -> tuple[mx.array, mx.Dtype]:
    """Give one array in at least float32, and the dtype of the result."""
    if not isinstance(gradients, mx.array):
        parts: Any = gradients if isinstance(gradients, (list, tuple)) else [gradients]
        found = [p.shape if isinstance(p, mx.array) else type(p).__name__ for p in parts]
        if len(set(found)) != 1 or isinstance(found[0], str):
            raise ValueError(
                f"[{who}] Expected an array or a list of arrays of one shape, but got {found}."
            )
        gradients = mx.stack(list(parts))
    dtype = gradients.dtype if is_float(gradients) else mx.float32
    return gradients.astype(dtype if dtype.size >= 4 else mx.float32), dtype
