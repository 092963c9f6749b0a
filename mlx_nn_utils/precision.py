"""Floating-point dtypes, and sums that keep their small terms."""

from typing import Any

import mlx.core as mx


def is_float(value: Any) -> bool:
    """Tell whether ``value`` is a floating-point or complex array."""
    return isinstance(value, mx.array) and mx.issubdtype(value.dtype, mx.inexact)


def widen(array: mx.array) -> mx.array:
    """Take a 16-bit array to float32, in which long sums keep their small terms."""
    return array.astype(mx.float32) if array.dtype.size < 4 else array


def total(parts: list[mx.array]) -> mx.array:
    """Add arrays of one shape, in at least float32."""
    stacked = mx.stack(parts)
    return widen(stacked).sum(0).astype(stacked.dtype) if is_float(stacked) else stacked.sum(0)
