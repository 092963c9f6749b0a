"""mlx-lm's own tokens, masks and batches, with their faults, to reproduce its runs."""

import datetime
import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.datasets import create_dataset

from ...compiling.guards import halved_bound
from ...lm.losses import NextTokenLoss
from ..config import Config
from ..data import BadRow, Dataset, Encoded, Indices, Row, Source, Sources, each_row
from ..errors import Error
from .base import Arguments, Key
from .sft import Supervised

_PADDING, _MOST_HALVINGS = 32, 3


class _Tokenized(NamedTuple):
    """A row's tokens, the place of its first target, and what mlx-lm sorts it by."""

    tokens: list[int]
    offset: int
    sort_key: int


class MlxLmBatches(Supervised):
    """A batch is its tokens, each row's span of targets, and the most that so many rows have."""

    def __init__(self, config: Config, sources: Sources, tokenizer: Any, date: datetime.date):
        self._rows = dict[str, list[_Tokenized]]()
        super().__init__(config, sources, tokenizer, date)

    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        ranks, limit = self._world.size(), self._config.max_seq_length
        own = [self._rows[key.split][i] for i in rows[self._world.rank() :: ranks]]
        spans = np.array([(row.offset, min(len(row.tokens), limit)) for row in own])
        tokens = np.zeros((len(own), self._padded(spans[:, 1].max())), np.int32)
        for line, row in zip(tokens, own, strict=True):
            line[: len(row.tokens)] = row.tokens[:limit]
        size, max_targets = self._config.batch_size // ranks, None
        if self._config.mask_prompt and len(own) == size * self._config.grad_accumulation_steps:
            max_targets = _max_targets(spans.reshape(-1, size, 2), tokens.shape[1])
        is_training = key.split == "train"
        return mx.array(tokens), mx.array(spans, mx.int32), max_targets if is_training else None

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, spans, most = arguments
        return loss.with_max_targets(most and max(most, loss.chunk_size), model, tokens, spans)

    def largest(self, rows: int, length: int) -> Arguments:
        return mx.ones((rows, length), mx.int32), mx.array([[0, length]] * rows), None

    def held_out(self, split: str) -> list[Indices]:
        """Give the batches of mlx-lm's first validation or test."""
        random, count = np.random.RandomState(self._config.seed), self.batches_of(split)
        if "train" in self.sets:
            self._shuffled("train", random)
        batches = self._shuffled(split, random)[: None if count < 0 else count]
        return [rows for batch in batches for rows in self._passes(batch)]

    @property
    def updates_per_epoch(self) -> float:
        batches = len(self._rows["train"]) // self._config.batch_size
        return batches / self._config.grad_accumulation_steps

    def longest(self, *splits: str) -> int:
        return self._padded(max(self.sets[split].given.max(initial=0) for split in splits))

    def checksums(self) -> list[int]:
        limit = self._config.max_seq_length
        return [
            _checksum([_checksum((row.tokens[:limit], row.offset)) for row in self._rows[split]])
            for split in ("train", "valid")
        ]

    def describe_batches(self) -> str:
        return "Batches: mlx-lm's."

    def _most_shared(self, split: str) -> None:
        return None

    def _default_batches(self, split: str) -> int:
        return 25 if split == "valid" else 500

    def _dealt(self) -> Iterator[Indices]:
        batches, size = self._training_batches(), self._config.grad_accumulation_steps
        while True:
            yield np.concatenate(list(itertools.islice(batches, size)))

    def _training_batches(self) -> Iterator[Indices]:
        """mlx-lm shuffles each validation with the generator that also orders the training."""
        random, numbers = np.random.RandomState(self._config.seed), itertools.count(1)
        while True:
            for batch, number in zip(self._shuffled("train", random), numbers, strict=False):
                is_validated = number == 1 or not number % self._config.steps_per_eval
                if is_validated and self.batches_of("valid"):
                    self._shuffled("valid", random)
                yield batch

    def _shuffled(self, split: str, random: np.random.RandomState) -> list[Indices]:
        order = np.argsort([row.sort_key for row in self._rows[split]], kind="stable")
        size = self._config.batch_size
        return [order[i * size :][:size] for i in random.permutation(len(order) // size)]

    def _padded(self, length: int) -> int:
        return min(1 + _PADDING * math.ceil(length / _PADDING), self._config.max_seq_length)

    def _read(self, split: str, sources: list[Source]) -> Dataset:
        adjustments, ignored = Counter[str](), set[str]()

        def tokenized(row: Row) -> _Tokenized:
            found = self._tokenized(row)
            adjustments.update(row.adjustments)
            ignored.update(row.ignored)
            return found

        rows = self._rows[split] = list(each_row(sources, tokenized, adjustments))
        if 0 < len(rows) < self._config.batch_size:
            raise Error(
                f"The {split} set has {len(rows)} rows, fewer than --batch-size "
                f"{self._config.batch_size}. Add rows, lower it, or leave --mlx-lm-batches out."
            )
        masks = ((t, bytearray(offset) + b"\1" * (len(t) - offset)) for t, offset, _ in rows)
        sequences = ([Encoded(tokens, mask[: len(tokens)])] for tokens, mask in masks)
        dataset = Dataset(sequences, self._config.max_seq_length, self.tokenizer.eos_token_ids)
        dataset.adjustments, dataset.ignored_columns = adjustments, sorted(ignored)
        dataset.check_targets(split, self._config.max_seq_length)
        return dataset

    def _tokenized(self, row: Row) -> _Tokenized:
        values = self._encoder.as_messages(row)
        settings: dict[str, Any] = {
            f"{kind}_feature": name for kind, name in row.features._asdict().items()
        }
        settings["mask_prompt"] = self._config.mask_prompt
        tokenizer: Any = self._encoder.tokenizer
        try:
            dataset = create_dataset([values], tokenizer, SimpleNamespace(**settings))
            tokens, offset = dataset.process(values)
        except Exception as error:
            raise BadRow(f"the tokenizer cannot take this row ({error!r})") from None
        return _Tokenized(tokens, offset, sort_key=len(values))


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _max_targets(spans: Any, width: int) -> int:
    """Bound each batch's targets by a half, a quarter or an eighth of it. Each bound is a trace."""
    most = np.maximum(spans[..., 1] - spans[..., 0] + 1, 0).sum(1).max()
    size = spans.shape[1] * (width - 1)
    return halved_bound(min(int(most), size), size, _MOST_HALVINGS)
