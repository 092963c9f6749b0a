"""Grouping rows of like length at random, in few widths."""

import numpy as np

from .dataset import Indices

_RATIOS = (2.0, 1.6, 1.4, 1.3, 1.25, 1.2, 1.15, 1.1)
"""How far apart two widths may be, from the fewest shapes on."""

_LITTLE = 0.12
"""The padding that is not worth further widths."""


class Batcher:
    """Deals rows of these ``lengths`` into batches of ``size``, each padded to one of its widths.

    Rows are sorted into classes by their width, and shuffled within those. A class has more rows
    than a batch, so that no two epochs need be alike.

    Attributes:
        widths: They ascend, and are at least ``ratio`` apart.
        padding: The part of all positions that is padding, in a typical epoch.
    """

    def __init__(self, lengths: Indices, size: int, ratio: float) -> None:
        self._lengths, self._size = lengths, size
        ordered, widths, floors = np.sort(lengths), [int(lengths.max())], list[int]()
        unclassed = len(lengths)
        while shorter := int(np.searchsorted(ordered, widths[0] / ratio, "right")):
            widths.insert(0, int(ordered[shorter - 1]))
            if size < min(unclassed - shorter, shorter):
                floors.insert(0, widths[0])
                unclassed = shorter
        self.widths, self._classes = np.array(widths), np.searchsorted(floors, lengths)
        order = self._order(np.random.RandomState(0))
        starts = np.arange(0, len(order), size)
        longest = np.maximum.reduceat(lengths[order], starts)
        heights = np.diff(starts, append=len(order))
        positions = self.widths[np.searchsorted(self.widths, longest)] @ heights
        self.padding = float(1 - lengths.sum() / positions)

    def __len__(self) -> int:
        return -(-len(self._lengths) // self._size)

    def epoch(self, seed: int, number: int) -> list[Indices]:
        """Give each row once. The one batch that may be short has some of the longest."""
        random = np.random.RandomState([seed, number])  # NumPy never changes its numbers.
        order = self._order(random)
        return [order[i * self._size :][: self._size] for i in random.permutation(len(self))]

    def width(self, rows: Indices) -> int:
        """Give the width that these rows are padded to."""
        return int(self.widths[np.searchsorted(self.widths, self._lengths[rows].max())])

    def _order(self, random: np.random.RandomState) -> Indices:
        order = random.permutation(len(self._lengths))
        return order[np.argsort(self._classes[order], kind="stable")]


def with_fewest_widths(lengths: Indices, size: int) -> Batcher:
    """Give the batcher with the fewest widths that wastes little."""
    batchers = [Batcher(lengths, size, ratio) for ratio in _RATIOS]
    return min(batchers, key=lambda batcher: max(batcher.padding, _LITTLE))
