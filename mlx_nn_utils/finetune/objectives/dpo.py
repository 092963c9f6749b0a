"""Direct preference optimization, against the model that the run started from."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.cli_ui import rprint
from tqdm import tqdm

from ...lm.groups import Sharing
from ...lm.losses import NextTokenLoss
from ...training.step import StepResult
from ..data import files, pairs
from ..data.encoding import Encoded
from ..data.examples import Indices
from ..data.formats import Chat
from ..data.templates import shared
from ..errors import Error
from ..models import trained_checksum
from ..options import Options
from . import references
from .base import Arguments, Objective

_PARTS = 4
"""A batch shares a whole number of such parts of its width, so that there are few shapes."""


class Preferences(Objective):
    """A row is a pair: its tokens, the mask of those after the shared ones, and its reference."""

    parse = staticmethod(pairs.parse)
    no_target = "lack a reply or have the same one twice", "Give each pair two replies that differ"
    has_reference = True

    def __init__(self, sources: files.Sources, tokenizer: Any, options: Options) -> None:
        super().__init__(sources, tokenizer, options)
        self._sharing = Sharing()
        self._tables = {
            split: references.table_of(self.sets[split], {}, split) for split in sources
        }

    def encode(self, parsed: list[Chat | str]) -> Sequence[Encoded]:
        train_on = "last" if self._options.train_on == "last" else "replies"
        sides = [self._encoder(side, train_on) for side in parsed]
        if isinstance(parsed[0], str) or sides[0].tokens == sides[1].tokens:
            common = shared(sides[0].tokens, sides[1].tokens)
            for side in sides:
                side.mask[:common] = bytes(common)
        return sides

    def collate(self, split: str, batches: list[Any]) -> Arguments:
        rows, height, width = self._own_rows(split, batches)
        tokens, mask = self.sets[split].padded(rows, height, width)
        reference = np.zeros((height, 2), np.float32)
        reference[: len(rows)] = self._tables[split][rows]
        start = self._prompt_length(split, np.concatenate(batches), width)
        return mx.array(tokens), mx.array(mask[..., start:]), mx.array(reference)

    def largest(self, rows: int, length: int) -> Arguments:
        mask = mx.ones((rows, 2, length - 1), mx.bool_)
        return mx.ones((rows, 2, length), mx.int32), mask, mx.zeros((rows, 2))

    def loss(self, head: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, mask, reference = arguments
        rewards = self._options.beta * (self._log_probs(head, model, tokens, mask) - reference)
        margins, is_pair = rewards[:, 0] - rewards[:, 1], mask.any((1, 2))

        def mean(values: mx.array) -> mx.array:
            return mx.where(is_pair, values, 0).sum() / mx.maximum(is_pair.sum(), 1)

        metrics = {"reward_margin": margins, "accuracy": margins > 0, "tokens": mask.sum((1, 2))}
        means = {name: mean(values) for name, values in metrics.items()}
        return mean(-nn.log_sigmoid(margins)), is_pair.sum(), means

    def tokens_in(self, result: StepResult) -> int:
        return round(float(result.metrics["tokens"]) * float(result.weight))

    def prepare(self, model: Any, head: NextTokenLoss, progress: dict[str, Any]) -> None:
        """Score each row that the run will meet, unless it was scored before a save."""
        self._sharing = Sharing.of(model, lambda text: rprint(f"Warning: {text}"))
        self._tables = {s: references.table_of(self.sets[s], progress, s) for s in self.sets}
        missing = [(s, rows) for s, rows in self._needed() if np.isnan(self._tables[s][rows]).any()]
        if missing and progress.get("untrained") not in (None, trained_checksum(model)):
            raise Error(
                "Cannot --resume: new pairs need the model that the run started from, as their "
                "reference. Pass the same --resume-adapter-file, or start a new run."
            )
        if missing:
            count = sum(len(rows) for _, rows in missing)
            rprint(
                f"Scoring {count:,} pairs with the starting model, as the reference.", flush=True
            )
        was_training = model.training
        model.eval()
        for split, rows in tqdm(missing, leave=False, disable=True if self._world.rank() else None):
            self._tables[split][rows] = self._scores(head, model, split, rows)
        model.train(was_training)
        for split, table in self._tables.items():
            references.keep(table, self.sets[split], progress, split)

    def _needed(self) -> Iterator[tuple[str, Indices]]:
        """Give the batches in which rows first come, so that rounding spares the first loss."""
        options = self._options
        if options.train:
            updates = options.iters // options.grad_accumulation_steps
            first = self.batcher.epoch(options.seed, 0)[:updates]
            yield from zip(itertools.repeat("train"), first)
        for split, count in (("valid", options.val_batches), ("test", options.test_batches or -1)):
            yield from zip(itertools.repeat(split), self.held_out(split, count))

    def _scores(self, head: NextTokenLoss, model: Any, split: str, rows: Indices) -> Any:
        tokens, mask, _ = self.collate(split, [rows])
        size, parts = self._options.batch_size // self._world.size(), []
        for i in range(0, len(tokens), size):
            parts.append(self._log_probs(head, model, tokens[i : i + size], mask[i : i + size]))
            mx.eval(parts[-1])
        return references.in_order(mx.concatenate(parts))[: len(rows)]

    def _log_probs(
        self, head: NextTokenLoss, model: Any, tokens: mx.array, mask: mx.array
    ) -> mx.array:
        return self._sharing.log_probs(head, model, tokens, mask.shape[2], mask).sum(-1)

    def _prompt_length(self, split: str, rows: Indices, width: int) -> int:
        """Count the tokens before which no pair of a batch has a target or a difference."""
        tokens, mask = self.sets[split].padded(rows, len(rows), width)
        is_own = (mask.any(1) | (tokens[:, 0] != tokens[:, 1])).any(0)
        part = max(width // _PARTS, 1)
        return max(int(is_own.argmax()) // part * part, 1)
