"""What the loop asks of an objective, and how rows are dealt unless one has its own way."""

import datetime
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...lm.losses import NextTokenLoss
from ...lm.prefixes.frozen import Prefix
from ...lm.prefixes.sharing import LEAST_SPAN
from ...training.evaluation import make_eval_step
from ...training.step import StepResult, trust_loss
from ..config import Config
from ..data import (
    Batcher,
    Dataset,
    Encoder,
    Indices,
    PrefixBatcher,
    Prefixes,
    Rendered,
    Row,
    Source,
    Sources,
    prefixes_worth_sharing,
    with_fewest_widths,
)
from ..events import Working, emit, muted
from .prefixes import SharedPrefixes

Arguments = tuple[Any, ...]
"""What one rank passes to a step."""


class Key(NamedTuple):
    """Which batch is meant: the split of its rows, and how many of that split came before."""

    split: str
    number: int


class Criterion(NamedTuple):
    """The metric by which one validation is better than another."""

    name: str
    is_higher_better: bool = False


class Objective(ABC):
    """Turns rows into tokens and those into batches, and gives the loss of a batch.

    Attributes:
        sets: The rows of each split that was given.
        tokenizer: The model's.
        remembered: What it has learnt of the starting model, as JSON. It is saved with the run.
        rows_at_once: The most held-out rows that all ranks take in one pass.
        prefixes: What its rows share.
        batches_by_prefix: False in a run that was begun with its rows in another order.
        has_reference: Whether :meth:`prepare` must see the starting model, also in a mere test.
        has_dropout: False if the loss compares passes, to which dropout would only add noise.
        criterion: What validation goes by.
    """

    has_reference, has_dropout = False, True
    criterion = Criterion("loss")

    def __init__(self, config: Config, sources: Sources, tokenizer: Any, date: datetime.date):
        self._config, self._encoder = config, Encoder(tokenizer, config, date)
        self.tokenizer, self._date, self._world = tokenizer, date, mx.distributed.init()
        self.sets = {split: self._read(split, each) for split, each in sources.items()}
        self.remembered: dict[str, Any] = {}
        self.rows_at_once = config.batch_size
        self.prefixes, self.batches_by_prefix = SharedPrefixes(self._find_prefixes), True

    @abstractmethod
    def encode(self, row: Row) -> Sequence[Rendered]:
        """Give the sequences of a row."""

    @abstractmethod
    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        """Give this rank's part of the rows of one update, or of one held-out pass."""

    @abstractmethod
    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        """Give what a step wants of a loss."""

    @abstractmethod
    def largest(self, rows: int, length: int) -> Arguments:
        """Make up the batch of so many rows that takes the most memory."""

    def set_mode(self, model: Any) -> Any:
        """Put a model that is in training mode into the mode that this objective trains in."""
        for module in [] if self.has_dropout else model.modules():
            if isinstance(module, nn.Dropout):
                module.eval()
        return model

    def try_out(self) -> None:  # noqa: B027
        """Raise if something that scoring needs is at fault. No weight has been read yet."""

    def verify_sharing(self, model: Any) -> None:
        """Let the model compute once what rows share, if they do and if it can."""
        if any(self.prefixes.of(split) for split in self.sets):
            self.prefixes.verify(model)

    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:  # noqa: B027
        """Look at the model before any update. ``is_start`` is false if it is not the run's."""

    def tokens_in(self, result: StepResult) -> int:
        """Count the targets of an update."""
        return int(result.weight)

    def shown(self, means: dict[str, float]) -> dict[str, float]:
        """Turn the means of the loss's metrics, over any number of batches, into the user's."""
        return {name: value for name, value in means.items() if name != "tokens"}

    def report(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Give further metrics of the training batches since the last call, and samples of them."""
        return {}, []

    def check_result(self) -> None:  # noqa: B027
        """Raise if the run, which has ended, had nothing to learn from."""

    # Dealing the rows.

    @cached_property
    def iterations(self) -> int:
        """The batches of the whole run."""
        config = self._config
        updates = math.ceil(round((config.epochs or 0) * self.updates_per_epoch, 6))
        return config.iters or max(updates, 1) * config.grad_accumulation_steps

    def updates(self) -> Iterator[Indices]:
        """Give the rows of each update of the run. The last may have fewer batches."""
        size = self._config.grad_accumulation_steps
        for start, rows in zip(range(0, self.iterations, size), self._dealt(), strict=False):
            yield np.concatenate(np.array_split(rows, size)[: self.iterations - start])

    def held_out(self, split: str) -> list[Indices]:
        """Give the rows of each pass of a validation or test. They are the same each time."""
        lengths, count = self.sets[split].lengths, self.batches_of(split)
        rows = np.random.RandomState(0).permutation(len(lengths))
        rows = rows if count < 0 else rows[: count * self._config.batch_size]
        groups = found.groups if (found := self.prefixes.of(split)) else np.zeros_like(lengths)
        rows = rows[np.lexsort((lengths[rows], groups[rows]))]
        alike = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
        return [each for some in alike for each in self._passes(some)]

    def batches_of(self, split: str) -> int:
        """Count the batches of a validation or test, where -1 stands for all."""
        count = self._config.val_batches if split == "valid" else self._config.test_batches or None
        return self._default_batches(split) if count is None else count

    @cached_property
    def batcher(self) -> Batcher:
        """It deals the training rows into updates."""
        lengths, size = self.sets["train"].lengths, self._rows_of_an_update
        found = self.prefixes.of("train")
        return PrefixBatcher(lengths, size, found) if found else with_fewest_widths(lengths, size)

    @property
    def updates_per_epoch(self) -> float:
        """How many updates go through the training set once."""
        return len(self.batcher)

    def longest(self, *splits: str) -> int:
        """Give the width of the widest batch of these splits."""
        return max(int(self.sets[split].lengths.max(initial=0)) for split in splits)

    def least_prefix(self, length: int) -> Prefix | None:
        """Give what any batch of a run shares, for rows that are shortened to ``length``."""
        if not (train := self.prefixes.of("train")):
            return None
        shared = train.least(self._rows_of_an_update)
        if len(self.sets["valid"]):
            shared = min(shared, valid.least(None) if (valid := self.prefixes.of("valid")) else 0)
        shared = shared * length // self.longest("train", "valid")
        return Prefix(min(shared, length - 1 - LEAST_SPAN), length)

    def checksums(self) -> list[int]:
        """Give numbers that a resumed run must find again."""
        return [self.sets[split].checksum for split in ("train", "valid")]

    def describe_batches(self) -> str:
        """Say how the training rows are padded."""
        count, padding = len(self.batcher.widths), self.batcher.padding
        return f"Batches: {count} width(s), {padding:.0%} padding. {self.prefixes.describe()}"

    @short_of_the_limit()
    def measure(self, model: Any, loss: NextTokenLoss, split: str) -> dict[str, float]:
        """Give the mean loss and metrics of a held-out split."""
        self.verify_sharing(model)
        step = trust_loss(make_eval_step(model, partial(self.loss, loss), compile=False))
        passes, results = self.held_out(split), []
        for number, rows in enumerate(passes):
            emit(Working(f"Scoring the {split} rows", number, len(passes)))
            results.append(step(*self.batch(model, rows, Key(split, number))))
        total = reduce(add, results)
        means = {name: float(value) for name, value in total.metrics.items()}
        return {"loss": float(total.loss), **self.shown(means)}

    def last_replies(self, split: str, sources: list[Source]) -> Dataset:
        """Give the rows of a split once more, with only each one's last reply as its targets."""
        if self._config.train_on == "last":
            return self.sets[split]
        config = self._config.model_copy(update={"train_on": "last", "mask_prompt": True})
        with muted():  # The user has been told of these rows.
            return type(self)(config, {split: sources}, self.tokenizer, self._date).sets[split]

    def _read(self, split: str, sources: list[Source]) -> Dataset:
        return Dataset.read(split, sources, self.encode, self._encoder, self._config)

    def _most_shared(self, split: str) -> Indices | None:
        """Give the most positions of each row that a batch may share, unless none are shared."""
        return None

    def _find_prefixes(self, split: str) -> Prefixes | None:
        if not self.batches_by_prefix or (limits := self._most_shared(split)) is None:
            return None
        size = self._rows_of_an_update if split == "train" else self._config.batch_size
        return prefixes_worth_sharing(self.sets[split], limits, size)

    @property
    def _rows_of_an_update(self) -> int:
        return self._config.batch_size * self._config.grad_accumulation_steps

    def _dealt(self) -> Iterator[Indices]:
        for epoch in itertools.count():
            yield from self.batcher.epoch(self._config.seed, epoch)

    def _default_batches(self, split: str) -> int:
        return -1

    def _passes(self, rows: Indices) -> list[Indices]:
        size = self.rows_at_once
        return [rows[start : start + size] for start in range(0, len(rows), size)]

    def _own_rows(self, rows: Indices, split: str) -> tuple[Indices, int, int]:
        """Give this rank's rows, and the height and the width of every rank's batch."""
        ranks, longest = self._world.size(), int(self.sets[split].lengths[rows].max())
        width = self.batcher.width(rows) if split == "train" else longest
        return rows[self._world.rank() :: ranks], -(-len(rows) // ranks), width
