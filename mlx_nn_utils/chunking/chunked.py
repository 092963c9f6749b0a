"""A loss summed over slices, so that a large head never holds all its activations."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.splitting import split_rows
from ..engine.region import Region
from ..engine.tape import Tape
from ..precision import total
from ..rows import count_rows, require_count


def chunked_loss(
    fn: Callable[..., Any], x: mx.array, *aligned: Any, chunk_size: int, params: Any = None
) -> Any:
    """Sum ``fn`` over slices along the first axis, with one slice's activations alive at a time.

    Args:
        fn: ``fn(x_slice, *aligned_slices)`` gives the slice's *summed* loss, or a tuple, list or
            dict of such sums.
        x: The input of the head, usually ``(tokens, width)``.
        *aligned: Arrays that are sliced with ``x``, such as targets and masks.
        chunk_size: The rows in a slice. The last one may have fewer.
        params: As for :func:`remat`.

    Example:
        >>> import mlx.nn as nn
        >>> head, hidden, targets = nn.Linear(4, 100), mx.ones((10, 4)), mx.arange(10)
        >>> def summed(h, t):
        ...     return nn.losses.cross_entropy(head(h), t, reduction="sum")
        >>> total = chunked_loss(summed, hidden, targets, chunk_size=4)
        >>> mx.allclose(total, summed(hidden, targets)).item()
        True
    """
    require_count(chunk_size, "[chunked_loss] chunk_size")
    rows = count_rows({"x": x, "aligned": aligned}, "[chunked_loss] x and aligned")
    chunks = split_rows((x, *aligned), range(chunk_size, rows, chunk_size))
    with Tape() as tape:
        losses = [_require_sums(tape.record(Region(fn, chunk, params=params))) for chunk in chunks]
    return trees.zip_map(lambda _, parts: total(parts), losses, "[chunked_loss] The results")


def _require_sums(result: Any) -> Any:
    for leaf in trees.leaves(result):
        if not isinstance(leaf, mx.array) or leaf.size != 1:
            found = f"the shape {leaf.shape}" if isinstance(leaf, mx.array) else repr(leaf)
            raise ValueError(
                f"[chunked_loss] fn must return a scalar array, but gave {found}. "
                "Sum the loss over the slice."
            )
    return result
