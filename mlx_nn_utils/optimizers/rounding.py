"""Rounding float32 to 16 bits stochastically, with noise that is a hash of a seed.

Note [Stochastic rounding]
A value between two neighbours goes to each with a chance that makes the result right on average,
so updates that are far smaller than their gap still add up. The noise of an entry is the exclusive
or of a key for its array and of one for its index along each axis. This is tabulation hashing: any
three entries are independent, and a new seed gives new keys. No random number is drawn and no
index is larger than an axis. All that has the size of the array fuses into one kernel.
"""

import zlib
from collections.abc import Iterable
from functools import reduce

import mlx.core as mx

_ULP = 0.7 * 2.0**-23
"""A float32 plus this share of itself rounds to the next float32."""

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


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
        return (_to_bfloat16 if dtype == mx.bfloat16 else _to_float16)(x, keys)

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


@mx.compile
def _to_float16(x: mx.array, keys: list[mx.array]) -> mx.array:
    """Leave the nearest value for the other neighbour, if the noise is below the way to it."""
    near = x.astype(mx.float16).astype(mx.float32)
    gap = mx.maximum(mx.abs((x + x * _ULP) - x) * 2**13, 2.0**-24)
    chance = reduce(mx.bitwise_xor, keys).astype(mx.float32) * 2.0**-32
    rest = x - near  # NaN for what is not finite, which then stays.
    moved = mx.where(mx.abs(rest) > gap * chance, near + mx.sign(rest) * gap, near)
    return moved.astype(mx.float16)


@mx.compile
def _to_bfloat16(x: mx.array, keys: list[mx.array]) -> mx.array:
    """Do the same by adding noise to the low 16 bits and cutting them off, which is much faster.

    The noise counts from the nearest value, so it is flipped where that lies towards 0.
    """
    bits = x.view(mx.uint32)
    chance = mx.minimum(reduce(mx.bitwise_xor, keys), 2**31 - 1).astype(mx.float32)
    noise = (chance * 2.0**-16).astype(mx.int32).astype(mx.uint32)
    nearest_is_outer = ((bits & 0xFFFF) + ((bits >> 16) & 1) + 0x7FFF) >> 16
    flip = (nearest_is_outer - 1) & 0xFFFF
    safe = mx.where((bits & 0x7FFFFFFF) > _INFINITY, _NAN, bits)  # Some NaNs would overflow.
    return ((safe + (noise ^ flip)) >> 16).astype(mx.uint16).view(mx.bfloat16)
