"""Means that can be added up over batches and ranks."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ranks import of_all_ranks


class Tally:
    """The sum and the count behind each mean, and the samples that came last."""

    def __init__(self, sums: Any = (), samples: Sequence[dict[str, Any]] = ()) -> None:
        self._sums: dict[str, tuple[float, float]] = dict(sums)
        self.samples = list(samples)

    def __add__(self, later: "Tally") -> "Tally":
        both = Tally(self._sums, later.samples or self.samples)
        for name, (total, count) in later._sums.items():
            both.add(name, total, count)
        return both

    def add(self, name: str, total: Any, count: Any) -> None:
        """Count ``count`` values, which add up to ``total``."""
        before = self._sums.get(name, (0.0, 0.0))
        self._sums[name] = before[0] + float(total), before[1] + float(count)

    def add_each(self, name: str, values: Any) -> None:
        """Count the values that are not NaN."""
        self.add(name, np.nansum(values), np.count_nonzero(~np.isnan(values)))

    def total(self, name: str) -> float:
        """Give one sum."""
        return self._sums[name][0]

    def mean(self, name: str) -> float:
        """Give one mean, which is NaN without values."""
        total, count = self._sums[name]
        return total / count if count else math.nan

    def means(self) -> dict[str, float]:
        """Give all."""
        return {name: self.mean(name) for name in self._sums}

    def of_all_ranks(self) -> "Tally":
        """Add up each rank's, with the first one's samples."""
        tallies = [Tally(*each) for each in of_all_ranks([self._sums, self.samples])]
        return Tally(sum(tallies, Tally())._sums, tallies[0].samples)
