"""Preference tuning on pairs of a chosen and a rejected answer: DPO, ORPO and SimPO."""

import datetime
import itertools
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from ...lm.losses import NextTokenLoss
from ...lm.prefixes.sharing import LEAST_SPAN
from ...training.step import StepResult
from ..config import Config
from ..data import Indices, Rendered, Row, Sources
from ..errors import Error
from ..events import Working, emit, note
from ..model.vocabulary import require_learnable
from .answers import AnswerScorer, Padded, own_part
from .base import Arguments, Key, Objective
from .preference_losses import LOSSES


class Preferences(Objective):
    """A row is a pair: its tokens, the mask of those after the shared ones, and its reference."""

    has_dropout = False  # It would only add noise to the margins.
    _answers, _rows_are = 2, "pairs"
    _references: dict[str, Any]
    """For each split, the starting model's two log-probabilities of each row; NaN until known."""

    def __init__(self, config: Config, sources: Sources, tokenizer: Any, date: datetime.date):
        super().__init__(config, sources, tokenizer, date)
        self._formula, self._scorer = LOSSES[config.train_mode], AnswerScorer(self.prefixes)
        self.has_reference = self._formula.has_reference

    def encode(self, row: Row) -> Sequence[Rendered]:
        return self._encoder.pair(row)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        reference = own_part(self._references[key.split][rows]) if self.has_reference else None
        return *self._scorer.arguments(self._padded(key.split, rows)), reference

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, prefix, reference = arguments
        log_probs = self._scorer.log_probs(loss, model, tokens, mask, prefix)
        beta = self._config.beta
        if reference is None:
            scores = log_probs / mx.maximum(mask.sum(2), 1)
        else:
            scores = log_probs - reference
        chosen, rejected = scores[:, 0], scores[:, 1]
        metrics = {
            "reward_margin": beta * (chosen - rejected),
            "accuracy": chosen > rejected,
            "chosen_reward": beta * chosen,
            "rejected_reward": beta * rejected,
        }
        return means_over_rows(self._formula.of_scores(chosen, rejected, beta), mask, metrics)

    def largest(self, rows: int, length: int) -> Arguments:
        shape, prefix = (rows, self._answers), self.least_prefix(length)
        mask = mx.ones((*shape, length - 1 - (prefix.length if prefix else 0)), mx.bool_)
        reference = mx.zeros(shape) if self.has_reference else None
        return mx.ones((*shape, length), mx.int32), mask, prefix, reference

    def tokens_in(self, result: StepResult) -> int:
        return round(float(result.metrics["tokens"]) * float(result.weight))

    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        self.verify_sharing(model)
        if self._formula.imitates and not self._config.resume:
            require_learnable(model, loss, self.tokenizer, self.sets["train"].last_tokens)
        if self.has_reference:
            self._score_reference(model, loss, is_start)

    def verify_sharing(self, model: Any) -> None:
        if self._answers > 1:
            self.prefixes.verify(model)
        super().verify_sharing(model)

    def _most_shared(self, split: str) -> Indices | None:
        return self.sets[split].first_targets() - LEAST_SPAN

    def _padded(self, split: str, rows: Indices) -> Padded:
        width = self._own_rows(rows, split)[2]
        prefix = self.prefixes.of_batch(split, rows, width)
        return *self.sets[split].padded(rows, len(rows), width), prefix

    def _log_probs(self, loss: NextTokenLoss, model: Any, split: str, rows: Indices) -> Any:
        """Give the two log-probabilities of each row."""
        return self._scorer.on_all_ranks(loss, model, self._padded(split, rows), self.rows_at_once)

    # The reference.

    def _score_reference(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        """Score each row that the run will meet, unless it was scored before a save."""
        tables = self._references = {split: self._recalled(split) for split in self.sets}
        missing = [
            (s, rows) for s, rows in self._first_batches() if np.isnan(tables[s][rows]).any()
        ]
        if missing and not is_start:
            raise Error(
                f"Cannot --resume: new {self._rows_are} need the model that the run started from, "
                "as their reference. Pass the same --resume-adapter-file, or start a new run."
            )
        if count := sum(len(rows) for _, rows in missing):
            note(f"Scoring {count:,} {self._rows_are} with the starting model, as the reference.")
        for number, (split, rows) in enumerate(missing):
            emit(Working("Scoring the reference", number, len(missing)))
            tables[split][rows] = self._log_probs(loss, model, split, rows)
        for split, table in tables.items():
            text = b64encode(table.astype("<f4").tobytes()).decode()
            self.remembered[split] = [self.sets[split].checksum, text]

    def _recalled(self, split: str) -> Any:
        checksum, text = self.remembered.get(split, (None, ""))
        if checksum != self.sets[split].checksum:
            return np.full((len(self.sets[split]), 2), np.nan, np.float32)
        return np.frombuffer(b64decode(text), "<f4").reshape(-1, 2).copy()

    def _first_batches(self) -> Iterator[tuple[str, Indices]]:
        """Score each row in the batch that first trains on it, so that its first reward is 0."""
        for split in self.sets:
            if split == "train":
                batches = list(itertools.islice(self.updates(), len(self.batcher)))
            else:
                batches = self.held_out(split)
            yield from zip(itertools.repeat(split), batches)


def means_over_rows(losses: mx.array, mask: mx.array, metrics: dict[str, mx.array]) -> Any:
    """Give what a step wants of a loss. Rows without a target only fill a rank's batch up."""
    is_row = mask.any((1, 2))

    def mean(values: mx.array) -> mx.array:
        return mx.where(is_row, values, 0).sum() / mx.maximum(is_row.sum(), 1)

    metrics = metrics | {"tokens": mask.sum((1, 2))}
    return mean(losses), is_row.sum(), {name: mean(values) for name, values in metrics.items()}
