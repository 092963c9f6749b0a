"""An array's bytes, and words that tell it from others."""

import zlib
from collections.abc import Iterator
from typing import Any

import mlx.core as mx

from ..precision import float64_safe

_PIECE_BYTES = 2**24
"""An axis has fewer than 2**31 entries, so a large array's bytes cannot lie along one."""


@float64_safe
def bytes_of(array: mx.array) -> memoryview:
    """Evaluate ``array``, and give its memory."""
    raw: Any = mx.contiguous(array.reshape(-1)).view(mx.uint8)
    mx.eval(raw)
    return memoryview(raw)


def layout(array: mx.array) -> str:
    """Describe an array's dtype and shape."""
    return f"{str(array.dtype).rpartition('.')[2]} {array.shape}"


@float64_safe
def checksum(array: mx.array) -> str:
    """Describe an array's dtype, shape and bits."""
    mx.eval(array)  # By itself, in case it is a read. See Note [Finished reads].
    crc = 0
    for piece in _pieces(array):
        crc = zlib.crc32(bytes_of(piece), crc)
    return f"{layout(array)} with checksum {crc:08x}"


def _pieces(array: mx.array) -> Iterator[mx.array]:
    """Give the entries in order, as small arrays that are not empty."""
    if array.nbytes <= _PIECE_BYTES:
        yield from [array] if array.size else []
        return
    rows = max(_PIECE_BYTES * len(array) // array.nbytes, 1)
    for start in range(0, len(array), rows):
        piece = array[start : min(start + rows, len(array))]
        yield from _pieces(piece.squeeze(0) if rows == 1 else piece)
