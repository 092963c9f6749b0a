"""Taking a batch in, and cutting it into micro-batches."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.splitting import split_rows
from ..rows import count_rows, has_rows
from ..state.walk import Walk

Batch = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the named arguments of a step."""


class Piece(NamedTuple):
    """Some rows of a batch."""

    batch: Batch
    rows: int


class _RowList:
    """A list with one entry a row. To the functions for trees, it is a leaf."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries


def split_batch(batch: Batch, count: int, who: str) -> list[Piece]:
    """Cut ``batch`` into up to ``count`` pieces. NumPy's arrays become MLX's, or else lists."""
    batch = trees.map_leaves(_from_numpy, batch)
    if count == 1:
        return [Piece(batch, next((x.shape[0] for x in Walk([batch]).arrays if x.ndim), 1))]
    who = f"{who} To be split into micro_batches, the batch"
    named = {**dict(enumerate(batch[0])), **batch[1]}
    rows = _count_rows(named, who)
    count = max(min(count, rows), 1)
    if count == 1:
        return [Piece(batch, rows)]
    marked = {key: _mark_row_lists(part, rows, str(key), who) for key, part in named.items()}
    bounds = [i * rows // count for i in range(count + 1)]
    pieces = []
    for part, (start, end) in zip(split_rows(marked, bounds[1:-1]), pairwise(bounds), strict=True):
        part = trees.map_leaves(lambda leaf: _rows_of(leaf, start, end), part)  # noqa: B023
        args = tuple(part.pop(i) for i in range(len(batch[0])))
        pieces.append(Piece((args, part), end - start))
    return pieces


def _from_numpy(leaf: Any) -> Any:
    if type(leaf).__module__ != "numpy" or not getattr(leaf, "ndim", 0):
        return leaf
    return leaf.tolist() if leaf.dtype.kind in "OSU" else mx.array(leaf)


def _count_rows(named: dict[Any, Any], who: str) -> int:
    lengths = {len(part) for part in named.values() if isinstance(part, list)}
    if len(lengths) == 1 and not any(map(has_rows, trees.leaves(named))):
        return lengths.pop()
    return count_rows(named, who)


def _mark_row_lists(node: Any, rows: int, path: str, who: str) -> Any:
    """Find the lists with one entry a row, and refuse all else that may have such entries."""
    is_plain = not any(map(has_rows, trees.leaves(node)))
    if is_plain and isinstance(node, Sequence) and not isinstance(node, (str, bytes)):
        if len(node) == rows and isinstance(node, list):
            return _RowList(node)
        if len(node) == rows:
            raise ValueError(
                f"{who} must be clear about its rows, but {path} is a {type(node).__name__} of "
                f"{rows} entries. Make it a list if they are one a row, and else a dict."
            )
    if trees.is_branch(node):
        parts = [
            _mark_row_lists(x, rows, trees.join(path, k), who) for k, x in trees.children(node)
        ]
        return trees.with_children(node, parts)
    is_data = is_plain and not callable(node) and not isinstance(node, nn.Module)
    if is_data and any(x.shape[:1] == (rows,) for x in Walk([node]).arrays):
        raise TypeError(
            f"{who} must keep its arrays in dicts, lists and tuples, but {path} is a "
            f"{type(node).__name__} that holds an array of {rows} rows. Pass its fields."
        )
    return node


def _rows_of(leaf: Any, start: int, end: int) -> Any:
    return leaf.entries[start:end] if isinstance(leaf, _RowList) else leaf
