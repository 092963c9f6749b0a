"""Rounding float32 to 16 bits stochastically, with noise that is a hash of a seed.

Note [Stochastic rounding]
A value between two neighbours goes to each with a chance that makes the result right on average,
so updates that are far smaller than their gap still add up. The noise of an entry is the exclusive
or of a key for its array and of one for its index along each axis. This is tabulation hashing: any
three entries are independent, and a new seed gives new keys. No random number is drawn and no
index is larger than an axis. All that has the size of the array is arithmetic that MLX fuses into
one kernel, which a view of the bits would not be.
"""

import zlib
from collections.abc import Iterable
from functools import partial, reduce

import mlx.core as mx

_ULP = 0.7 * 2.0**-23
"""A float32 plus this share of itself rounds to the next float32."""


class Rounder:
    """Rounds the arrays of one update. The result depends only on the seed and an array's name."""

    def __init__(self, seed: mx.array, names: Iterable[str]) -> None:
        self._seed = _hash(seed.astype(mx.uint32), mx.array(1, mx.uint32))
        self._indices = {name: i for i, name in enumerate(names)}
        # As constants, these would give each array a kernel of its own to be compiled.
        checksums = [zlib.crc32(name.encode()) for name in self._indices]
        self._keys = _hash(mx.array(checksums, mx.uint32), self._seed)
        self._tables: dict[tuple[int, int, int], mx.array] = {}

    def __call__(self, name: str, x: mx.array, dtype: mx.Dtype, first_row: int = 0) -> mx.array:
        """Round an array, or some rows. What ``dtype`` holds, such as infinity, keeps its bits."""
        i = self._indices[name]
        keys = [self._keys[i : i + 1].squeeze()]
        for axis, size in enumerate(x.shape):
            keys.append(self._table(0 if axis else first_row, size, x.ndim - 1 - axis))
        return _ROUND[dtype](x, keys)

    def _table(self, start: int, size: int, axes_after: int) -> mx.array:
        """Give the keys for some indices along an axis."""
        if (start, size, axes_after) not in self._tables:
            seed = _hash(self._seed, mx.array(axes_after, mx.uint32))
            table = _hash(mx.arange(start, start + size, dtype=mx.uint32), seed)
            self._tables[start, size, axes_after] = table.reshape(size, *[1] * axes_after)
        return self._tables[start, size, axes_after]


@mx.compile
def _hash(x: mx.array, seed: mx.array) -> mx.array:
    """Have each bit change half of all bits, with the shifts and factors of MurmurHash3."""
    x = x ^ seed
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = (x ^ (x >> shift)) * mx.array(factor, mx.uint32)
    return x ^ (x >> 16)


def _round(
    dtype: mx.Dtype, steps: int, least_gap: float, x: mx.array, keys: list[mx.array]
) -> mx.array:
    """Round to a dtype whose values are ``steps`` float32 values apart, or else ``least_gap``."""
    near = x.astype(dtype).astype(mx.float32)
    gap = mx.abs((x + x * _ULP) - x) * steps
    gap = mx.maximum(gap, least_gap) if least_gap else gap
    chance = reduce(mx.bitwise_xor, keys).astype(mx.float32) * 2.0**-32
    rest = x - near  # NaN for what is not finite, which then stays.
    return mx.where(mx.abs(rest) > gap * chance, near + mx.sign(rest) * gap, near).astype(dtype)


_ROUND = {
    mx.bfloat16: mx.compile(partial(_round, mx.bfloat16, 2**16, 0)),
    mx.float16: mx.compile(partial(_round, mx.float16, 2**13, 2.0**-24)),
}
