"""Direct preference optimization, against the model that the run started from."""

import itertools
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...distributed.agreement import gather
from ...lm.groups import Sharing
from ...lm.losses import NextTokenLoss
from ...training.step import StepResult
from ..data import Indices, Rendered, Row
from ..errors import Error
from ..events import Working, emit, note, warn
from .base import Arguments, Key, Objective

_PARTS = 4
"""A batch shares a whole number of such parts of its width, so that there are few shapes."""


class Preferences(Objective):
    """A row is a pair: its tokens, the mask of those after the shared ones, and its reference."""

    has_reference = True
    _sharing = Sharing()
    _references: dict[str, Any]
    """For each split, the starting model's log-probability of each side; NaN until it is known."""

    def encode(self, row: Row) -> Sequence[Rendered]:
        return self._encoder.pair(row)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        own, height, width = self._own_rows(rows, key.split)
        tokens, mask = self.sets[key.split].padded(own, height, width)
        reference = np.zeros((height, 2), np.float32)
        reference[: len(own)] = self._references[key.split][own]
        start = self._prompt_length(key.split, rows, width)
        return mx.array(tokens), mx.array(mask[..., start:]), mx.array(reference)

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, reference = arguments
        rewards = self._config.beta * (self._log_probs(loss, model, tokens, mask) - reference)
        margins, is_pair = rewards[:, 0] - rewards[:, 1], mask.any((1, 2))

        def mean(values: mx.array) -> mx.array:
            return mx.where(is_pair, values, 0).sum() / mx.maximum(is_pair.sum(), 1)

        metrics = {"reward_margin": margins, "accuracy": margins > 0, "tokens": mask.sum((1, 2))}
        means = {name: mean(values) for name, values in metrics.items()}
        return mean(-nn.log_sigmoid(margins)), is_pair.sum(), means

    def largest(self, rows: int, length: int) -> Arguments:
        mask = mx.ones((rows, 2, length - 1), mx.bool_)
        return mx.ones((rows, 2, length), mx.int32), mask, mx.zeros((rows, 2))

    def tokens_in(self, result: StepResult) -> int:
        return round(float(result.metrics["tokens"]) * float(result.weight))

    def set_mode(self, model: Any) -> Any:
        """Turn dropout off. The reference has none, so it would only add noise to the margins."""
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        return model

    @short_of_the_limit()
    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        """Score each row that the run will meet, unless it was scored before a save."""
        self._sharing = Sharing.of(model, warn)
        tables = self._references = {split: self._recalled(split) for split in self.sets}
        missing = [
            (s, rows) for s, rows in self._first_batches() if np.isnan(tables[s][rows]).any()
        ]
        if missing and not is_start:
            raise Error(
                "Cannot --resume: new pairs need the model that the run started from, as their "
                "reference. Pass the same --resume-adapter-file, or start a new run."
            )
        if count := sum(len(rows) for _, rows in missing):
            note(f"Scoring {count:,} pairs with the starting model, as the reference.")
        for number, (split, rows) in enumerate(missing):
            emit(Working("Scoring the reference", number, len(missing)))
            tables[split][rows] = self._scores(loss, model, split, rows)
        for split, table in tables.items():
            text = b64encode(table.astype("<f4").tobytes()).decode()
            self.remembered[split] = [self.sets[split].checksum, text]

    def _recalled(self, split: str) -> Any:
        checksum, text = self.remembered.get(split, (None, ""))
        if checksum != self.sets[split].checksum:
            return np.full((len(self.sets[split]), 2), np.nan, np.float32)
        return np.frombuffer(b64decode(text), "<f4").reshape(-1, 2).copy()

    def _first_batches(self) -> Iterator[tuple[str, Indices]]:
        """Score each row in the batch that first trains on it, so that the first loss is ln 2."""
        for split in self.sets:
            if split == "train":
                batches = list(itertools.islice(self.updates(), len(self.batcher)))
            else:
                batches = self.held_out(split)
            yield from zip(itertools.repeat(split), batches)

    def _scores(self, loss: NextTokenLoss, model: Any, split: str, rows: Indices) -> Any:
        tokens, mask, _ = self.batch(model, rows, Key(split, 0))
        size, parts = -(-self.rows_at_once // self._world.size()), []
        for i in range(0, len(tokens), size):
            parts.append(self._log_probs(loss, model, tokens[i : i + size], mask[i : i + size]))
            mx.eval(parts[-1])
        own = mx.concatenate(parts)
        each = gather(own.flatten(), self._world) if self._world.size() > 1 else own
        # The rows were dealt to the ranks in turn.
        return np.array(each).reshape(-1, *own.shape).swapaxes(0, 1).reshape(-1, 2)[: len(rows)]

    def _log_probs(
        self, loss: NextTokenLoss, model: Any, tokens: mx.array, mask: mx.array
    ) -> mx.array:
        return self._sharing.log_probs(loss, model, tokens, mask.shape[2], mask).sum(-1)

    def _prompt_length(self, split: str, rows: Indices, width: int) -> int:
        """Count the tokens before which no pair of a batch has a target or a difference."""
        tokens, mask = self.sets[split].padded(rows, len(rows), width)
        is_own = (mask.any(1) | (tokens[:, 0] != tokens[:, 1])).any(0)
        part = max(width // _PARTS, 1)
        return max(int(is_own.argmax()) // part * part, 1)
