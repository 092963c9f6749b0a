"""Finding the tokens that many rows start with, such as a system prompt or few-shot examples."""

import zlib
from typing import Any

import numpy as np

from .dataset import Dataset, Indices

LEAST_PREFIX = 32
"""Fewer positions do not pay for the second call of each block."""

RARE = 32
"""A prefix that fewer than one in so many rows have is not worth remembering."""

_STEP = 16
_LEAST_GAIN = 0.25
"""The part of what is left of its rows that a prefix must cover. Less is not worth sorting for."""

_MOST_LENGTHS, _WORTH_A_LENGTH = 4, 0.03
"""Each length is a trace of its own, so it must spare this part of all tokens."""


class Prefixes:
    """Sorts the rows of a dataset into groups that start alike.

    A length counts positions. The rows have one more token in common, which the last one predicts.

    Args:
        dataset: The rows.
        limits: The most positions of each that may be shared.
        least_rows: The different rows that make a group. Copies of one row are not kept together.

    Attributes:
        groups: The number of each row's group, or 0.
        lengths: The few lengths that batches share. They ascend from what all rows share, or 0.
        shared: The one of those for each row.
    """

    def __init__(self, dataset: Dataset, limits: Indices, least_rows: int) -> None:
        self._dataset, self._limits = dataset, limits
        members = _members(_search(dataset, limits, least_rows))
        found = np.array([self.common(rows) for rows in members], np.int64)
        floor = self.common(np.arange(len(dataset))) if members else 0
        sizes = np.array(list(map(len, members)), np.int64)
        self.lengths = _few_lengths(found, sizes, floor, int(dataset.lengths.sum()))
        self.groups, self.shared = np.zeros(len(dataset), np.int64), np.full(len(dataset), floor)
        numbers: dict[bytes, int] = {}
        for rows, length in zip(members, _at_most(self.lengths, found), strict=True):
            if length:  # Groups that differ only later become one.
                key = self.tokens(rows, length).tobytes()
                self.groups[rows] = numbers.setdefault(key, len(numbers) + 1)
                self.shared[rows] = length

    def __bool__(self) -> bool:
        return bool(self.lengths[-1])

    def common(self, rows: Indices) -> int:
        """Give all that these rows can share, or 0 if that is too little."""
        limit = int(self._limits[rows].min())
        length = self._dataset.common_length(rows, limit + 1) - 1 if limit >= LEAST_PREFIX else 0
        return length if length >= LEAST_PREFIX else 0

    def of_batch(self, rows: Indices) -> int:
        """Give the one of ``lengths`` that these rows share."""
        most, groups = int(self.shared[rows].min()), self.groups[rows]
        if (groups == groups[0]).all():
            return most
        return int(_at_most(self.lengths, min(most, self.common(rows))))

    def least(self, size: int | None) -> int:
        """Give what any batch shares, if rows that fill no batch of ``size`` are put together."""
        counts = np.bincount(self.groups)
        is_mixed = size and bool(counts[0]) + np.count_nonzero(counts[1:] % size) > 1
        return int(self.lengths[0] if is_mixed else self.shared.min())

    def tokens(self, rows: Indices, length: int) -> Any:
        """Give the tokens at the positions that these rows share."""
        return self._dataset.sequence(int(rows[0]))[0][:length]

    def members(self) -> list[Indices]:
        """Give the rows of each group, from the largest on."""
        return sorted(_members(self.groups), key=len, reverse=True)


def _search(dataset: Dataset, limits: Indices, least_rows: int) -> Indices:
    """Go down the tree of all rows' tokens, a step at a time, while a branch has enough rows."""
    count = len(dataset)
    groups, depths, sizes = (np.zeros(count, np.int64) for _ in range(3))
    rows, branches, is_first = np.arange(count), np.zeros(count, np.int64), None
    start, end = 0, LEAST_PREFIX + 1
    while len(rows := rows[limits[rows] >= end - 1]) >= least_rows:
        keys = np.column_stack([branches[rows].astype(np.int32), dataset.window(rows, start, end)])
        flat = np.ascontiguousarray(keys).view(f"V{keys[0].nbytes}")[:, 0]
        branches[rows] = np.unique(flat, return_inverse=True)[1]
        rows = rows[np.bincount(branches[rows])[branches[rows]] >= least_rows]
        is_first = _first_copies(dataset, rows) if is_first is None else is_first
        rows = rows[np.bincount(branches[rows], is_first[rows])[branches[rows]] >= least_rows]
        own = branches[rows]
        size = np.bincount(own)[own]
        left = np.bincount(own, dataset.lengths[rows])[own] / size - depths[rows]
        is_worth = end - depths[rows] > np.maximum(LEAST_PREFIX, _LEAST_GAIN * left)
        is_taken = is_worth | (size == sizes[rows])
        taken = rows[is_taken]
        groups[taken] = groups.max(initial=0) + 1 + own[is_taken]
        depths[taken], sizes[taken] = end, size[is_taken]
        start, end = end, end + _STEP
    return groups


def _first_copies(dataset: Dataset, rows: Indices) -> Any:
    """Mark those of ``rows`` that no earlier one equals."""
    sums = np.zeros(len(rows), np.int64)
    for side in range(dataset.sequences):
        each = (zlib.crc32(dataset.sequence(row, side)[0]) for row in rows.tolist())
        sums = sums << 31 ^ np.fromiter(each, np.int64)
    is_first = np.zeros(len(dataset), np.bool_)
    is_first[rows[np.unique(sums, return_index=True)[1]]] = True
    return is_first


def _members(groups: Indices) -> list[Indices]:
    rows = np.flatnonzero(groups)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []


def _few_lengths(found: Indices, sizes: Indices, floor: int, tokens: int) -> Indices:
    """Add the length that spares the most, for as long as one is worth it."""
    lengths = np.array([floor])
    while len(lengths) < _MOST_LENGTHS and len(found):
        now, choices = _at_most(lengths, found), np.unique(found)
        gains = [sizes @ (np.maximum(n - now, 0) * (found >= n)) for n in choices]
        if max(gains) <= _WORTH_A_LENGTH * tokens:
            break
        lengths = np.sort([*lengths, choices[np.argmax(gains)]])
    return lengths


def _at_most(lengths: Indices, limits: Any) -> Any:
    return lengths[np.searchsorted(lengths, limits, "right") - 1]
