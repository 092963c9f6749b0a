"""KTO: preference tuning on single answers that are labelled good or bad.

Note [One KL for an update]
KTO measures each answer against an estimate of the KL from the reference: the mean score of
mismatched rows, in which a prompt has another row's answer, and at least 0. A mean that is clamped
does not add up over micro-batches or ranks. So it is taken before the step, over all rows of the
update, and the step gets it as a constant. A held-out split likewise has one for all its passes.
Each row keeps its mismatched answer for the whole run, so that the reference scores it only once.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...lm.losses import NextTokenLoss
from ..data import Indices, LabelledDataset, Rendered, Row, Source
from ..events import Working, emit
from .answers import own_part
from .base import Arguments, Key
from .preferences import Preferences, means_over_rows


class Labels(Preferences):
    """A row is an answer: its tokens, its mask, its reference, its label and the update's KL.

    The reference scores it, and then its mismatched row. See Note [One KL for an update].
    """

    _answers, _rows_are = 1, "rows"
    sets: dict[str, LabelledDataset]  # type: ignore[assignment]
    _training_loss: NextTokenLoss
    _held_out_kl: float

    def encode(self, row: Row) -> Sequence[Rendered]:
        return self._encoder.labelled(row)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        if key.split == "train":
            kl = self._kl(self._training_loss, model, key.split, [rows])
        else:
            kl = self._held_out_kl
        tokens, mask, prefix, reference = super().batch(model, rows, key)
        is_good = own_part(self.sets[key.split].is_good[rows])
        kls = mx.array(np.full(len(tokens), kl, "f4"))
        return tokens, mask, prefix, reference[:, :1], is_good, kls

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, prefix, reference, is_good, kl = arguments
        scores = (self._scorer.log_probs(loss, model, tokens, mask, prefix) - reference)[:, 0]
        chosen, rejected = mx.where(is_good, scores, kl), mx.where(is_good, kl, scores)
        beta, metrics = self._config.beta, {"kl": kl}
        for side, is_side in (("chosen", is_good), ("rejected", ~is_good)):
            metrics |= {f"{side}_share": is_side, f"{side}_sum": is_side * beta * scores}
        return means_over_rows(self._formula.of_scores(chosen, rejected, beta), mask, metrics)

    def largest(self, rows: int, length: int) -> Arguments:
        return *super().largest(rows, length), mx.ones(rows, mx.bool_), mx.zeros(rows)

    def shown(self, means: dict[str, float]) -> dict[str, float]:
        """Give each label's mean reward, if any row had that label."""
        rewards = {
            f"{side}_reward": means[f"{side}_sum"] / share
            for side in ("chosen", "rejected")
            if (share := means[f"{side}_share"])
        }
        if len(rewards) == 2:
            margin = rewards["chosen_reward"] - rewards["rejected_reward"]
            rewards = {"reward_margin": margin} | rewards
        return rewards | {"kl": means["kl"]}

    def longest(self, *splits: str) -> int:
        mismatched = (int(self.sets[split].mismatched_lengths.max(initial=0)) for split in splits)
        return max(super().longest(*splits), *mismatched)

    def describe_batches(self) -> str:
        is_good = self.sets["train"].is_good
        labels = f"Labels: {is_good.sum():,} good, {(~is_good).sum():,} bad."
        return f"{super().describe_batches()} {labels}"

    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        self._training_loss = loss
        super().prepare(model, loss, is_start)

    def measure(self, model: Any, loss: NextTokenLoss, split: str) -> dict[str, float]:
        emit(Working(f"Estimating the KL on the {split} rows"))
        self._held_out_kl = self._kl(loss, model, split, self.held_out(split))
        return super().measure(model, loss, split)

    def _read(self, split: str, sources: list[Source]) -> LabelledDataset:
        return LabelledDataset.read(split, sources, self.encode, self._encoder, self._config)

    def _log_probs(self, loss: NextTokenLoss, model: Any, split: str, rows: Indices) -> Any:
        own = super()._log_probs(loss, model, split, rows)
        return np.column_stack([own, self._mismatched(loss, model, split, rows)])

    def _kl(self, loss: NextTokenLoss, model: Any, split: str, batches: list[Indices]) -> float:
        reference = self._references[split][:, 1]
        scores = [self._mismatched(loss, model, split, rows) - reference[rows] for rows in batches]
        return float(np.maximum(np.concatenate(scores).mean(dtype=np.float64), 0))

    def _mismatched(self, loss: NextTokenLoss, model: Any, split: str, rows: Indices) -> Any:
        """Give the log-probabilities of the mismatched rows. Those of training have few widths."""
        width = int(self.sets[split].mismatched_lengths[rows].max())
        if split == "train":
            width = min(w for w in (*self.batcher.widths, self.longest(split)) if w >= width)
        prefix = self.prefixes.of_batch(split, rows, width)
        padded = *self.sets[split].mismatched(rows, width), prefix
        return self._scorer.on_all_ranks(loss, model, padded, self.rows_at_once)[:, 0]
