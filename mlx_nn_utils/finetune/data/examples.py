"""The tokens and masks of a whole split, at five bytes a token."""

import zlib
from array import array
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .encoding import Encoded

Indices = NDArray[np.int64]


class Examples:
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
        self.sequences = 1
        for row in rows:
            given.append(max(len(sequence.tokens) for sequence in row))
            ends = [sequence.mask.rfind(1, 1, limit) + 1 for sequence in row]
            is_truncated = any(1 in sequence.mask[limit:] for sequence in row)
            self.truncated += is_truncated
            self.emptied += is_truncated and not all(ends)
            self.sequences = len(row)
            for sequence, end in zip(row, ends, strict=True) if all(ends) else ():
                tokens.extend(sequence.tokens[:end])
                masks += b"\0" + sequence.mask[1:end]  # Nothing predicts the first token.
                bounds.append(len(tokens))
        self._tokens, self._masks = np.frombuffer(tokens, np.int32), np.frombuffer(masks, np.bool_)
        self._bounds, self.given = np.array(bounds), np.array(given)
        self.lengths = np.diff(self._bounds).reshape(-1, self.sequences).max(1)
        starts = self._bounds[:: self.sequences].tolist()
        self.counts = np.array([masks.count(1, *span) for span in pairwise(starts)], np.int64)
        self.checksum = zlib.crc32(bounds, zlib.crc32(masks, zlib.crc32(tokens)))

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
