"""Supervised fine-tuning: the mean cross-entropy of the targets."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import mlx.core as mx
import numpy as np

from ...compiling.guards import halved_bound
from ...lm.losses import NextTokenLoss
from ...lm.prefixes.sharing import LEAST_SPAN
from ..data import Indices, Rendered, Row
from ..model.vocabulary import require_learnable
from .base import Arguments, Key, Objective


class Supervised(Objective):
    """A batch is its tokens, the mask of its targets, bounds on their number, and its prefix."""

    def encode(self, row: Row) -> Sequence[Rendered]:
        return self._encoder.supervised(row)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        own, height, width = self._own_rows(rows, key.split)
        tokens, mask = (x[:, 0] for x in self.sets[key.split].padded(own, height, width))
        prefix = self.prefixes.of_batch(key.split, rows, width)
        bounds = None
        if key.split == "train":
            bounds = self._max_targets(mask[:, 1:], prefix.length if prefix else 0)
        return mx.array(tokens), mx.array(mask[:, 1:]), bounds, prefix

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, bounds, prefix = arguments
        most = bounds and (bounds["prefix"], bounds["row"])
        return self.prefixes.sharing.loss(loss, model, tokens[None], mask[None], prefix, most)

    def largest(self, rows: int, length: int) -> Arguments:
        tokens, mask = mx.ones((rows, length), mx.int32), mx.ones((rows, length - 1), mx.bool_)
        return tokens, mask, None, self.least_prefix(length)

    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        if not self._config.resume:
            require_learnable(model, loss, self.tokenizer, self.sets["train"].last_tokens)

    def _most_shared(self, split: str) -> Indices | None:
        return self.sets[split].lengths - 1 - LEAST_SPAN

    def _max_targets(self, mask: Any, shared: int) -> dict[str, int]:
        """Spare a compiled head the prompts, with one bound, and so one trace, for each shape."""
        own, in_prefix = mask.shape[1] - shared, int(mask[:, :shared].any(0).sum())
        in_a_row = int(mask[:, shared:].sum(1).max())
        usual = min(self._most_own_targets(shared, mask.shape[1] + 1), own)
        return {
            "prefix": in_prefix and halved_bound(in_prefix, shared),
            "row": usual if in_a_row <= usual else halved_bound(in_a_row, own),
        }

    @cached_property
    def _most_own_targets(self) -> Callable[[int, int], int]:
        """For the rows with a prefix of some length and up to some width: the most after it."""
        dataset = self.sets["train"]
        counts, shared = dataset.counts.copy(), np.zeros(len(dataset), np.int64)
        if found := self.prefixes.of("train"):
            shared = found.shared
            for rows in found.members():
                counts[rows] -= dataset.sequence(int(rows[0]))[1][: shared[rows[0]] + 1].sum()

        def most(length: int, width: int) -> int:
            return int(counts[(shared == length) & (dataset.lengths <= width)].max(initial=0))

        return cache(most)
