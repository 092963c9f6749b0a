"""Supervised fine-tuning: the mean cross-entropy of the targets."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from ...lm.losses import NextTokenLoss
from ..data import formats
from ..data.encoding import Encoded
from .base import Arguments, Objective


class Supervised(Objective):
    """A batch is its tokens, the mask of its targets, and the most of those that a row may have."""

    parse = staticmethod(formats.parse)

    def encode(self, parsed: formats.Chat | str) -> Sequence[Encoded]:
        return [self._encoder(parsed, self._options.train_on)]

    def collate(self, split: str, batches: list[Any]) -> Arguments:
        rows, height, width = self._own_rows(split, batches)
        tokens, mask = self.sets[split].padded(rows, height, width)
        bound = self._most_targets[width] if split == "train" else None
        return mx.array(tokens[:, 0]), mx.array(mask[:, 0, 1:]), bound

    def largest(self, rows: int, length: int) -> Arguments:
        return mx.ones((rows, length), mx.int32), mx.ones((rows, length - 1), mx.bool_), None

    @staticmethod
    def loss(head: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, bound = arguments
        return head.with_max_targets(bound and bound * len(tokens), model, tokens, mask=mask)

    @cached_property
    def _most_targets(self) -> dict[int, int]:
        """Spare a compiled head the prompts, with one bound, and so one trace, for each width."""
        counts, lengths = self.sets["train"].counts, self.sets["train"].lengths
        return {int(width): int(counts[lengths <= width].max()) for width in self.batcher.widths}
