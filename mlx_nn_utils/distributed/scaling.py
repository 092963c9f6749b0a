"""Turning a sum over ranks into a mean, without leaving the range of float16."""

import math
import numbers
from typing import Any

import mlx.core as mx

from ..precision import float64_safe, widen

Weight = float | mx.array


@float64_safe
def checked_weight(weight: Any) -> Weight:
    """Give a rank's weight as a float or a float32 scalar, or raise if it can be none."""
    if isinstance(weight, mx.array):
        if weight.size == 1:
            return weight.astype(mx.float32).reshape(())
    elif isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf:
        return float(weight)
    raise ValueError(f"[GradientAverager] weight must be one number of 0 or more: {weight!r}.")


class Equal:
    """The scaling for ranks that count alike."""

    def __init__(self, size: int) -> None:
        self._size = size
        # Dividing by a power of two first loses no bits, and keeps a float16 sum in range.
        self._headroom = 1 << (size - 1).bit_length()

    def _divides_first(self, *dtypes: mx.Dtype) -> bool:
        """If that is all the dividing, it is done while the leaf before is on the wire."""
        return self._headroom == self._size or mx.float16 in dtypes

    def before(self, x: mx.array, wire: mx.Dtype) -> mx.array:
        """Give what to send for ``x``."""
        return (x * (1 / self._headroom) if self._divides_first(wire, x.dtype) else x).astype(wire)

    def after(self, total: mx.array, dtype: mx.Dtype) -> mx.array:
        """Give the mean from the sum of what was sent."""
        divisor = self._size / (self._headroom if self._divides_first(total.dtype, dtype) else 1)
        return total.astype(dtype) if divisor == 1 else total.astype(dtype) / divisor


class Weighted:
    """The scaling for ranks that count by their weights."""

    def __init__(self, weight: Weight, total: mx.array) -> None:
        self._weight = weight
        self._share = weight / mx.where(total == 0, 1, total)

    def before(self, x: mx.array, wire: mx.Dtype) -> mx.array:
        """Give what to send for ``x``."""
        part = widen(x) * (self._share / 2 if wire == mx.float16 else self._share)
        if isinstance(self._weight, mx.array) or self._weight == 0:
            part = mx.where(self._weight == 0, 0, part)
        return part.astype(wire)

    def after(self, total: mx.array, dtype: mx.Dtype) -> mx.array:
        """Give the mean from the sum of what was sent."""
        if total.dtype != mx.float16:
            return total.astype(dtype)
        # Rounding may take a mean of finite values just past the largest float16.
        mean, largest = widen(total) * 2, mx.finfo(dtype).max
        return mx.where(mx.isinf(total), mean, mx.clip(mean, -largest, largest)).astype(dtype)
