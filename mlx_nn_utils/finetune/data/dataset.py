"""The tokens and masks of a whole split, at five bytes a token."""

import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import events
from ..config import Config
from ..errors import Error
from .encoding import Encoded, Encoder
from .files import Source, each_row
from .formats import Row

Indices = NDArray[np.int64]


class Dataset:
    """Rows of one or more sequences each. Those that lack a target are only counted.

    A sequence is cut after ``limit`` tokens, and then after its last target.

    Attributes:
        given: The length of every row that was given, before it was cut.
        sequences: How many each row has.
        truncated: How many rows lost a target to the limit.
        emptied: How many lost all.
        lengths: The length of the longest sequence of each row that is kept.
        counts: The targets of each.
        checksum: It changes with any token or target.
    """

    def __init__(self, rows: Iterable[Sequence[Encoded]], limit: int) -> None:
        tokens, masks, bounds, given = array("i"), bytearray(), array("q", [0]), array("q")
        self.truncated = self.emptied = 0
        self.sequences, cut = 1, list[bool]()
        self.last_tokens, self.ignored_columns = set[int](), list[str]()
        self.has_replies, self.adjustments = True, Counter[str]()
        for row in rows:
            given.append(max(len(sequence.tokens) for sequence in row))
            ends = [sequence.mask.rfind(1, 1, limit) + 1 for sequence in row]
            is_truncated = any(1 in sequence.mask[limit:] for sequence in row)
            self.truncated += is_truncated
            self.emptied += is_truncated and not all(ends)
            self.sequences = len(row)
            cut += [is_truncated] * all(ends)
            for sequence, end in zip(row, ends, strict=True) if all(ends) else ():
                tokens.extend(sequence.tokens[:end])
                masks += b"\0" + sequence.mask[1:end]  # Nothing predicts the first token.
                bounds.append(len(tokens))
                self.last_tokens.update(() if is_truncated else tokens[-1:])
        self.cut = np.array(cut, np.bool_)
        self._tokens, self._masks = np.frombuffer(tokens, np.int32), np.frombuffer(masks, np.bool_)
        self._bounds, self.given = np.array(bounds), np.array(given)
        self.lengths = np.diff(self._bounds).reshape(-1, self.sequences).max(1)
        starts = self._bounds[:: self.sequences].tolist()
        self.counts = np.array([masks.count(1, *span) for span in pairwise(starts)], np.int64)
        self.checksum = zlib.crc32(bounds, zlib.crc32(masks, zlib.crc32(tokens)))

    @classmethod
    def read(
        cls,
        split: str,
        sources: list[Source],
        encode: Callable[[Row], Sequence[Encoded]],
        encoder: Encoder,
        config: Config,
    ) -> "Dataset":
        """Tokenize the rows of a split, and warn of those that are cut or left out."""
        limit = config.max_seq_length
        dataset = cls(each_row(sources, encode), limit)
        given, fault, cure = len(dataset.given), "have no reply", "Add replies, or --train-on all"
        if dataset.sequences > 1:
            fault, cure = (
                "lack a reply or have the same one twice",
                "Give each pair two replies that differ",
            )
        if dataset.truncated:
            events.warn(
                f"--max-seq-length {limit} truncates {dataset.truncated} of the {given} "
                f"{split} rows, and leaves {dataset.emptied} without a target."
            )
        if silent := given - len(dataset) - dataset.emptied:
            events.warn(f"{silent} of the {given} {split} rows {fault}, and are left out.")
        if given and not len(dataset):
            cure = "Raise --max-seq-length" if dataset.emptied else cure
            raise Error(f"No {split} row has a target left. {cure}.")
        return dataset

    @property
    def greatest_token(self) -> int:
        """The greatest id, or -1 if there is none."""
        return int(self._tokens.max(initial=-1))

    def sequence(self, row: int, side: int = 0) -> tuple[Any, Any]:
        """Give the tokens and the mask of one sequence."""
        start, end = self._bounds[row * self.sequences + side :][:2]
        return self._tokens[start:end], self._masks[start:end]

    def __len__(self) -> int:
        return len(self.lengths)

    def padded(self, rows: Indices, height: int, width: int) -> tuple[Any, Any]:
        """Give tokens and masks of the shape ``(height, sequences, width)``, filled up with 0."""
        tokens = np.zeros((height, self.sequences, width), np.int32)
        masks = np.zeros(tokens.shape, np.bool_)
        for i, j in np.ndindex(len(rows), self.sequences):
            start, end = self._bounds[rows[i] * self.sequences + j :][:2]
            tokens[i, j, : end - start] = self._tokens[start:end]
            masks[i, j, : end - start] = self._masks[start:end]
        return tokens, masks
