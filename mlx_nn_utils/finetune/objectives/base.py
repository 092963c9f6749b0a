"""What the loop asks of an objective, and what those on the command's own batches share."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.cli_ui import rprint

from ...lm.losses import NextTokenLoss
from ...training.step import StepResult
from ..data import files
from ..data.batching import Batcher, with_fewest_widths
from ..data.encoding import Encoded, Encoder
from ..data.examples import Examples, Indices
from ..errors import Error
from ..options import Options

Arguments = tuple[Any, ...]
"""What one rank passes to a step."""


class Objective(ABC):
    """Turns rows into tokens and those into batches, and gives the loss of a batch.

    Attributes:
        sets: The examples of each split.
        tokenizer: The model's.
        no_target: Why rows may have no target, and the cure.
        has_reference: Whether :meth:`prepare` must see the starting model, also in a mere test.
    """

    no_target = "have no reply", "Add replies, or --train-on all"
    has_reference = False

    def __init__(self, sources: files.Sources, tokenizer: Any, options: Options) -> None:
        self._options, self._encoder = options, Encoder(tokenizer)
        self.tokenizer, self._world = tokenizer, mx.distributed.init()
        self.sets = {split: self._examples(split, sources[split]) for split in files.SPLITS}
        for split, examples in self.sets.items():
            _check_targets(examples, split, options.max_seq_length, *self.no_target)

    @staticmethod
    @abstractmethod
    def parse(row: Any, first: Any, options: Options) -> Any:
        """Read a row, or raise. This needs no tokenizer, so it comes before any download."""

    @abstractmethod
    def encode(self, parsed: Any) -> Sequence[Encoded]:
        """Give the sequences of a row."""

    @abstractmethod
    def collate(self, split: str, batches: list[Any]) -> Arguments:
        """Join the batches of one update, and give this rank's part."""

    @abstractmethod
    def largest(self, rows: int, length: int) -> Arguments:
        """Make up the batch of so many rows that takes the most memory."""

    @abstractmethod
    def loss(self, head: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        """Give what a step wants of a loss."""

    def prepare(self, model: Any, head: NextTokenLoss, progress: dict[str, Any]) -> None:  # noqa: B027
        """Learn what the loss needs of the starting model. All ranks call this together."""

    def batches(self) -> Iterator[Any]:
        """Give the batches to train on, without end. Those of one update are of like length."""
        for epoch in itertools.count():
            for rows in self.batcher.epoch(self._options.seed, epoch):
                yield from np.array_split(rows, self._options.grad_accumulation_steps)

    def held_out(self, split: str, count: int) -> Iterator[Any]:
        """Give so many batches, or all for -1. They hold the same rows each time."""
        lengths, size = self.sets[split].lengths, self._options.batch_size
        rows = np.random.RandomState(0).permutation(len(lengths))
        rows = rows if count < 0 else rows[: count * size]
        rows = rows[np.argsort(lengths[rows], kind="stable")]
        return (rows[start : start + size] for start in range(0, len(rows), size))

    @cached_property
    def batcher(self) -> Batcher:
        """It deals the training rows into updates."""
        size = self._options.batch_size * self._options.grad_accumulation_steps
        return with_fewest_widths(self.sets["train"].lengths, size)

    @property
    def updates_per_epoch(self) -> float:
        """How many updates go through the training set once."""
        return len(self.batcher)

    @property
    def longest(self) -> int:
        """The width of the widest batch to train or validate on."""
        return max(int(self.sets[split].lengths.max(initial=0)) for split in ("train", "valid"))

    def checksums(self) -> list[int]:
        """Give numbers that a resumed run must find again."""
        return [self.sets[split].checksum for split in ("train", "valid")]

    def tokens_in(self, result: StepResult) -> int:
        """Count the targets of an update."""
        return int(result.weight)

    def _examples(self, split: str, sources: list[files.Source]) -> Examples:
        rows = files.each_row(sources, lambda *row: self.encode(self.parse(*row)))
        return Examples(rows, self._options.max_seq_length)

    def _own_rows(self, split: str, batches: list[Indices]) -> tuple[Indices, int, int]:
        """Give this rank's rows, and the height and the width of every rank's batch."""
        rows, ranks = np.concatenate(batches), self._world.size()
        longest = int(self.sets[split].lengths[rows].max())
        width = self.batcher.width(rows) if split == "train" else longest
        return rows[self._world.rank() :: ranks], -(-len(rows) // ranks), width


def _check_targets(examples: Examples, split: str, limit: int, fault: str, cure: str) -> None:
    given = len(examples.given)
    if examples.truncated:
        rprint(
            f"Warning: --max-seq-length {limit} truncates {examples.truncated} of the {given} "
            f"{split} rows, and leaves {examples.emptied} without a target."
        )
    if silent := given - len(examples) - examples.emptied:
        rprint(f"Warning: {silent} of the {given} {split} rows {fault}, and are left out.")
    if given and not len(examples):
        cure = "Raise --max-seq-length" if examples.emptied else cure
        raise Error(f"No {split} row has a target left. {cure}.")
