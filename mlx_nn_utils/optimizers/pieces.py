"""Cutting a weight into pieces that are updated one after the other.

Note [Pieces]
An update works in float32, which for a whole embedding would take more than its state saves. So
each piece has arrays of its own in the state, which are freed as soon as they are replaced, and all
of a piece's results wait for one barrier. Pieces do not wait for each other, so any weight can be
updated alone.
"""

import math
from collections.abc import Iterator, Sequence

import mlx.core as mx

from .._mlx.order import exclusive_barrier

_GROUP = 64
_LEAST, _MOST = 2**16, 2**20
"""The entries of a piece. In between, its size and the number of pieces grow alike."""

_SMALL = 2**13


def piece_shapes(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Give each piece as a number of groups and their size. What is left over is a short group."""
    size, unit = math.prod(shape), max(_row_width(shape), _GROUP)
    step = math.ceil(min(max(128 * math.sqrt(size), _LEAST), _MOST) / unit) * unit // _GROUP
    groups, rest = divmod(size, _GROUP)
    whole = [(min(step, groups - start), _GROUP) for start in range(0, groups, step)]
    return whole + [(1, rest)] * bool(rest)


def cut(x: mx.array) -> Iterator[mx.array]:
    """Give the pieces of ``x``."""
    width, start = _row_width(x.shape), 0
    rows = x.reshape(-1, width)
    for shape in piece_shapes(x.shape):
        end = start + math.prod(shape) // width
        yield rows[start:end].reshape(shape)
        start = end


def join(pieces: list[mx.array], shape: Sequence[int]) -> mx.array:
    """Undo :func:`cut`."""
    if len(pieces) == 1:
        return pieces[0].reshape(shape)
    whole = mx.concatenate([piece.reshape(-1) for piece in pieces]).reshape(shape)
    return together({"whole": whole})["whole"]


def together(results: dict[str, mx.array]) -> dict[str, mx.array]:
    """Have MLX finish all these results, and free what made them, before it starts on others."""
    arrays = list(results.values())
    is_small = max(x.size for x in arrays) <= _SMALL
    tied = mx.depends(arrays, [] if is_small else [exclusive_barrier(arrays)])
    return dict(zip(results, tied, strict=True))


def _row_width(shape: Sequence[int]) -> int:
    """Cut between rows where they hold whole groups: flattening copies a transposed gradient."""
    return shape[-1] if shape and 0 < shape[-1] <= _LEAST and shape[-1] % _GROUP == 0 else 1
