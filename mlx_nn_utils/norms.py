"""Sums over many large arrays, taken in parts so that their temporaries stay small."""

from collections.abc import Callable, Iterable
from functools import lru_cache

import mlx.core as mx

from ._mlx.limits import ceiling
from .distributed.buckets import fill_buckets
from .modules.ties import Weights
from .precision import widen

PARTS, _LEAST_PART = 32, 2**21

FINE = 32
"""The fineness for updating in the backward pass, where less memory is worth more evaluations."""


def in_parts(names: Iterable[str], sizes: dict[str, int], fineness: int = 1) -> list[list[str]]:
    """Cut ``names`` into runs that are small beside all of ``sizes``, yet worth an evaluation."""
    listed = tuple(names)
    least = _LEAST_PART / fineness if ceiling.get() is None else 1
    entries = max(sum(sizes.values()) / PARTS, least)
    return list(map(list, _parts(listed, tuple(map(sizes.__getitem__, listed)), entries)))


@lru_cache(maxsize=1024)  # Each step asks the same again.
def _parts(names: tuple[str, ...], sizes: tuple[int, ...], entries: float) -> list[list[str]]:
    return [[names[i] for i in bucket] for bucket in fill_buckets(enumerate(sizes), entries)]


def in_fine_parts(sizes: dict[str, int]) -> list[list[str]]:
    """Cut one parameter group, so that each large weight is evaluated by itself."""
    return in_parts(sizes, sizes, FINE)


def entries_to_widen(total: int) -> int:
    """Say how many of ``total`` 16-bit entries to update at a time. A GPU needs more to be busy."""
    return max(total // (8 * PARTS), 2**16 if mx.default_device() == mx.cpu else 2**20)


def columns(x: mx.array, term: Callable[[mx.array], mx.array] = lambda x: x) -> mx.array:
    """Sum ``term`` of the entries down to a vector, in at least float32.

    Summing an axis at a time is twice as fast on the CPU, where one sum of 30 million terms would
    also be 13% short.
    """
    x = term(widen(mx.abs(x) if x.dtype == mx.complex64 else x))
    while x.ndim > 1:
        x = x.sum(0)
    return x if x.ndim else x[None]


class SquaredNorm:
    """Takes arrays in any groups and order, and gives the same bits for all of them."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._vectors: Weights = {}
        self._matrices: Weights = {}

    def add(self, arrays: Weights) -> None:
        """Reduce these arrays now, so that they can be freed."""
        # Vectors are small and many, so they are squared together at the end.
        self._vectors |= {n: x if x.ndim else x[None] for n, x in arrays.items() if x.ndim < 2}
        matrices = [name for name, x in arrays.items() if x.ndim > 1]
        running: Weights = {}
        # Each part is built while the one before runs, and small ones stay in the CPU's cache.
        for part in in_parts(matrices, self.sizes, fineness=8):
            squares = {name: columns(arrays[name], mx.square) for name in part}
            mx.eval(running)
            mx.async_eval(running := squares)
            self._matrices |= squares

    def of(self, names: Iterable[str]) -> mx.array:
        """Give the sum of the squares of those arrays."""
        listed, total = sorted(names), mx.array(0.0)
        for part in in_parts(listed, {name: self.sizes[name] for name in listed}):
            vectors = [self._vectors[name] for name in part if name in self._vectors]
            terms = [columns(mx.concatenate(vectors), mx.square)] if vectors else []
            terms += [self._matrices[name] for name in part if name in self._matrices]
            total = total + mx.concatenate(terms).sum().astype(mx.float32)
        return total
