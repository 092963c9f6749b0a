"""Supervised fine-tuning: the mean cross-entropy of the targets."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx

from ...lm.losses import NextTokenLoss
from ..data import Indices, Rendered, Row
from ..model.vocabulary import require_learnable
from .base import Arguments, Key, Objective


class Supervised(Objective):
    """A batch is its tokens, the mask of its targets, and the most of those that a row may have."""

    def encode(self, row: Row) -> Sequence[Rendered]:
        return self._encoder.supervised(row)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        own, height, width = self._own_rows(rows, key.split)
        tokens, mask = self.sets[key.split].padded(own, height, width)
        max_targets = self._max_targets[width] if key.split == "train" else None
        return mx.array(tokens[:, 0]), mx.array(mask[:, 0, 1:]), max_targets

    @staticmethod
    def loss(loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, in_a_row = arguments
        return loss.with_max_targets(in_a_row and in_a_row * len(tokens), model, tokens, mask=mask)

    def largest(self, rows: int, length: int) -> Arguments:
        return mx.ones((rows, length), mx.int32), mx.ones((rows, length - 1), mx.bool_), None

    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        if not self._config.resume:
            require_learnable(model, loss, self.tokenizer, self.sets["train"].last_tokens)

    @cached_property
    def _max_targets(self) -> dict[int, int]:
        """Spare a compiled head the prompts, with one bound, and so one trace, for each width."""
        counts, lengths = self.sets["train"].counts, self.sets["train"].lengths
        return {int(width): int(counts[lengths <= width].max()) for width in self.batcher.widths}
