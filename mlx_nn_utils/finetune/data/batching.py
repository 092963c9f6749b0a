"""Grouping rows of like length, and of one prefix, at random, in few widths."""

import numpy as np

from .dataset import Dataset, Indices
from .prefixes import RARE, Prefixes

_RATIOS = (2.0, 1.6, 1.4, 1.3, 1.25, 1.2, 1.15, 1.1)
"""How far apart two widths may be, from the fewest shapes on."""

_LITTLE, _LITTLE_FOR_SEVERAL = 0.12, 0.2
"""The padding that is not worth further widths; and that if each comes with several prefixes."""

_WORTH_IT = 0.85
"""Rows are sorted by prefixes only if that leaves no more than this part of the work."""

_REMEMBERED = 0.3
"""The part of a prefix's work that the frozen blocks usually have. One row spares no more."""

_SAMPLED_BATCHES = 1000


class Batcher:
    """Deals rows of these ``lengths`` into batches of ``size``, each padded to one of its widths.

    Rows are sorted into classes by their width, and shuffled within those. A class has more rows
    than a batch, so that no two epochs need be alike.

    Attributes:
        widths: They ascend, and are at least ``ratio`` apart.
        padding: The part of all positions that is padding, in a typical epoch.
        work: The positions that such an epoch computes, for each token.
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
        self.widths, self._floors = np.array(widths), floors
        order = self._order(np.random.RandomState(0))
        starts = np.arange(0, len(order), size)
        longest = np.maximum.reduceat(lengths[order], starts)
        heights = np.diff(starts, append=len(order))
        positions = self.widths[np.searchsorted(self.widths, longest)] @ heights
        self.padding, self.work = float(1 - lengths.sum() / positions), positions / lengths.sum()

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

    def classes(self, lengths: Indices) -> Indices:
        """Give the class of rows of these lengths."""
        return np.searchsorted(self._floors, lengths)

    def _order(self, random: np.random.RandomState) -> Indices:
        order = random.permutation(len(self._lengths))
        return order[np.argsort(self.classes(self._lengths[order]), kind="stable")]


def with_fewest_widths(lengths: Indices, size: int, little: float = _LITTLE) -> Batcher:
    """Give the batcher with the fewest widths that wastes little."""
    batchers = [Batcher(lengths, size, ratio) for ratio in _RATIOS]
    return min(batchers, key=lambda batcher: max(batcher.padding, little))


class PrefixBatcher(Batcher):
    """Keeps the rows of one prefix together, and pads them by what comes after it.

    Each epoch leaves other rows of a group over. Those join the rows that have no prefix. The
    batches of all groups come in a random order.
    """

    def __init__(self, lengths: Indices, size: int, prefixes: Prefixes) -> None:
        self._lengths, self._size, self._prefixes = lengths, size, prefixes
        self._whole, shared = with_fewest_widths(lengths, size), prefixes.shared
        # A row bears its part of the prefix, so a little padding matters less than it seems.
        self._part = int(shared[shared > 0].mean()) // size
        self._costs = lengths - shared + self._part
        little = _LITTLE if np.count_nonzero(prefixes.lengths) == 1 else _LITTLE_FOR_SEVERAL
        self._own = with_fewest_widths(self._costs[shared > 0], size, little)
        batches = self.epoch(0, 0)[:_SAMPLED_BATCHES]
        heights, widths, starts = np.array(
            [(len(rows), self.width(rows), prefixes.of_batch(rows)) for rows in batches]
        ).T
        tokens = lengths[np.concatenate(batches)].sum()
        self.widths, self.padding = np.unique(widths), float(1 - tokens / (heights @ widths))
        self.work = (heights @ widths - np.maximum(heights - 1, _REMEMBERED) @ starts) / tokens

    def width(self, rows: Indices) -> int:
        shared = self._prefixes.of_batch(rows)
        widths = np.minimum(self._own.widths + shared - self._part, self._whole.widths[-1])
        wide_enough = widths[widths >= self._lengths[rows].max()]
        return int(wide_enough[0]) if shared and len(wide_enough) else self._whole.width(rows)

    def _order(self, random: np.random.RandomState) -> Indices:
        order = random.permutation(len(self._lengths))
        order = order[np.argsort(self._prefixes.groups[order], kind="stable")]
        groups = self._prefixes.groups[order]
        places, sizes = np.arange(len(order)) - np.searchsorted(groups, groups), np.bincount(groups)
        is_left = (groups == 0) | (places < sizes[groups] % self._size)
        whole, own = self._whole.classes(self._lengths), self._own.classes(self._costs)
        left, grouped = order[is_left], order[~is_left]
        grouped = grouped[np.lexsort((own[grouped], groups[~is_left]))]
        return np.concatenate([grouped, left[np.argsort(whole[left], kind="stable")]])


def prefixes_worth_sharing(dataset: Dataset, limits: Indices, size: int) -> Prefixes | None:
    """Give all prefixes, or only the one of all rows, or none: whichever spares enough work.

    Rows that are sorted by their prefix are less alike in length, and so need more padding.
    """
    count, lengths = len(dataset), dataset.lengths
    least_rows = max(min(size, count) if size > 1 else count // RARE, 2)
    if not (every := Prefixes(dataset, limits, least_rows)):
        return None
    choices = [every]
    if 0 < every.lengths[0] < every.lengths[-1]:
        choices.insert(0, Prefixes(dataset, np.minimum(limits, every.lengths[0]), least_rows))
    best, work = None, with_fewest_widths(lengths, size).work
    for choice in filter(None, choices):
        if (own := PrefixBatcher(lengths, size, choice).work) <= _WORTH_IT * work:
            best, work = choice, own
    return best
