"""Taking a batch in, counting its rows, and cutting it into micro-batches."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.splitting import split_rows
from ...rows import Common, count_rows, has_rows
from ...state.walk import Walk

Batch = tuple[tuple[Any, ...], dict[str, Any]]
"""The positional and the named arguments of a step."""


class MicroBatch(NamedTuple):
    """Some rows of a batch."""

    batch: Batch
    rows: int
    doubt: str | None
    """Why the rows may not be those that the user means."""


class _RowList:
    """A list with one entry a row. To the functions for trees, it is a leaf."""

    def __init__(self, entries: list[Any]) -> None:
        self.entries = entries


def split_batch(batch: Batch, count: int, who: str, joined: int = 1) -> list[MicroBatch]:
    """Cut ``batch`` into up to ``count`` micro-batches, or into runs of ``joined`` of those.

    NumPy's arrays become MLX's, or else lists.
    """
    batch = trees.map_leaves(_from_numpy, batch)
    named = {**dict(enumerate(batch[0])), **batch[1]}
    rows, doubt = _guess_rows(named)
    if count == 1:
        return [MicroBatch(batch, 1 if rows is None else rows, doubt)]
    who = f"{who} To be split into micro_batches, the batch"
    are_sure = any(map(has_rows, _down_to_lists(named)))
    marked = {key: _mark_row_lists(x, rows, are_sure, str(key), who) for key, x in named.items()}
    if rows is None or any(getattr(leaf, "ndim", 0) for leaf in trees.leaves(marked)):
        rows = count_rows(marked, who)
    count = max(min(count, rows), 1)
    bounds = [*(i * rows // count for i in range(0, count, joined)), rows]
    found = []
    for part, (start, end) in zip(split_rows(marked, bounds[1:-1]), pairwise(bounds), strict=True):
        part = trees.map_leaves(partial(_entries_between, start, end), part)
        args = tuple(part.pop(i) for i in range(len(batch[0])))
        found.append(MicroBatch((args, part), end - start, doubt))
    return found


def _from_numpy(leaf: Any) -> Any:
    if type(leaf).__module__ != "numpy" or not getattr(leaf, "ndim", 0):
        return leaf
    return leaf.tolist() if leaf.dtype.kind in "OSU" else mx.array(leaf)


def _down_to_lists(node: Any) -> Iterator[Any]:
    if isinstance(node, list) or not trees.is_branch(node):
        yield node
    else:
        for _, child in trees.children(node):
            yield from _down_to_lists(child)


def _guess_rows(named: dict[Any, Any]) -> tuple[int | None, str | None]:
    """Count by the arrays outside lists, else by those anywhere, else by the lists' length."""
    parts = list(_down_to_lists(named))
    lists = [part for part in parts if isinstance(part, list)]
    lengths, doubt = [len(part) for part in parts if has_rows(part)], None
    if not lengths:
        data = [part for part in parts if not callable(part)]
        lengths = [len(x) for x in Walk(data).arrays if x.ndim]
        if lengths and any(map(_is_uniform, lists)):
            doubt = (
                "a list of like arrays counts as several fields, each with the rows along its "
                "first axis. Stack it if each entry is a row, and else make it a tuple"
            )
    lengths = lengths or [len(part) for part in lists]
    if lengths and 2 * lengths.count(lengths[0]) <= len(lengths):
        doubt = doubt or (
            f"its parts have the lengths {lengths[:8]}. Pass only arrays with one entry a row, "
            "and let the loss reach the others by itself"
        )
    return (lengths[0] if lengths else None), doubt


def _is_uniform(entries: list[Any]) -> bool:
    kinds = {tuple((x.shape, x.dtype) for x in trees.leaves(e) if has_rows(x)) for e in entries}
    return len(entries) > 1 and len(kinds) == 1 and kinds != {()}


def _mark_row_lists(node: Any, rows: int | None, are_sure: bool, path: str, who: str) -> Any:
    """Find the lists with one entry a row, and refuse all else that may have such entries."""
    lengths = {len(leaf) for leaf in trees.leaves(node) if has_rows(leaf)}
    is_sequence = isinstance(node, Sequence) and not isinstance(node, (str, bytes))
    if is_sequence and len(node) == rows and lengths != {rows}:
        if isinstance(node, list) and (not lengths or are_sure):
            return _RowList(node)
        if not lengths and rows != 1:
            raise ValueError(
                f"{who} must be clear about its rows, but {path} is a {type(node).__name__} of "
                f"{rows} entries. Make it a list if they are one a row, and else a dict."
            )
    if trees.is_branch(node):
        children = trees.children(node)
        parts = [_mark_row_lists(x, rows, are_sure, trees.join(path, k), who) for k, x in children]
        return trees.with_children(node, parts)
    is_data = not lengths and not callable(node) and not isinstance(node, (nn.Module, Common))
    if is_data and any(x.shape[:1] == (rows,) for x in Walk([node]).arrays):
        raise TypeError(
            f"{who} must keep its arrays in dicts, lists and tuples, but {path} is a "
            f"{type(node).__name__} that holds an array of {rows} rows. Pass its fields."
        )
    return node


def _entries_between(start: int, end: int, leaf: Any) -> Any:
    return leaf.entries[start:end] if isinstance(leaf, _RowList) else leaf
