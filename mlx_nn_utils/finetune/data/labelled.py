"""A split of single answers, each with its label and with another row's answer to its prompt."""

import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from .. import events
from ..config import Config
from .dataset import Dataset, Indices
from .encoding import Encoder
from .forms.labels import labels_of
from .rows import BadRow, Row
from .sources import Source
from .tokenizing import Encoded, Rendered


class LabelledDataset(Dataset):
    """Each sequence is a row of its own, so that a pair gives two.

    A row's mismatched answer is that of the row before it, and the first row's that of the last.
    If up to n neighbours have the same prompt, it comes from n rows before, so from another prompt.

    Attributes:
        mismatched_lengths: The length of each prompt with its mismatched answer, up to the limit.
    """

    def __init__(
        self, rows: Iterable[Sequence[Encoded]], limit: int, stops: Collection[int] = ()
    ) -> None:
        super().__init__(([sequence] for row in rows for sequence in row), limit, stops)
        numbers = range(len(self))
        self._starts = np.array([self.sequence(row)[1].argmax() for row in numbers], np.int64)
        prompts = (self.sequence(row)[0][: self._starts[row]].tobytes() for row in numbers)
        longest_run = max((len(list(run)) for _, run in groupby(prompts)), default=0)
        self._others = np.roll(np.arange(len(self)), longest_run if longest_run < len(self) else 1)
        answers = (self.lengths - self._starts)[self._others]
        self.mismatched_lengths = np.minimum(self._starts + answers, limit)

    @classmethod
    def read(
        cls,
        split: str,
        sources: Sequence[Source],
        encode: Callable[[Row], Sequence[Rendered]],
        encoder: Encoder,
        config: Config,
    ) -> "LabelledDataset":
        """Also read the labels, and warn if the training rows have only one."""
        labels, seen = list[int](), set[int]()

        def with_labels(row: Row) -> Sequence[Rendered]:
            sequences = encode(row)
            labels.extend(own := labels_of(row))
            seen.update(own)
            if seen >= {0, -1}:
                raise BadRow(
                    "the labels have both 0 and -1, so 0 may mean neutral. Remove the neutral "
                    "rows, and label each other one true or false"
                )
            return sequences

        dataset = super().read(split, sources, with_labels, encoder, config)
        assert isinstance(dataset, cls)
        dataset.is_good = np.array(labels)[dataset.kept] > 0
        dataset.checksum = zlib.crc32(dataset.is_good.tobytes(), dataset.checksum)
        if split == "train" and dataset.is_good.all():
            events.warn("All train rows are labelled good. For those, --train-mode sft is usual.")
        elif split == "train" and not dataset.is_good.any():
            events.warn(
                "All train rows are labelled bad, so nothing shows the model what to say instead. "
                "Add good rows, or keep the run short and its --learning-rate low."
            )
        return dataset

    def mismatched(self, rows: Indices, width: int) -> tuple[Any, Any]:
        """Give these rows as :meth:`padded` does, but each with its mismatched answer."""
        tokens = np.zeros((len(rows), 1, width), np.int32)
        masks = np.zeros(tokens.shape, np.bool_)
        for i, (row, other) in enumerate(zip(rows, self._others[rows], strict=True)):
            start, end = self._starts[row], self.mismatched_lengths[row]
            answer, mask = (x[self._starts[other] :][: end - start] for x in self.sequence(other))
            tokens[i, 0, :start] = self.sequence(row)[0][:start]
            tokens[i, 0, start:end], masks[i, 0, start:end] = answer, mask
        return tokens, masks
