"""The tokens and masks of a whole split, at five bytes a token."""

import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import events
from ..config import Config
from ..errors import Error
from .encoding import Encoder, has_reply
from .rows import Row
from .sources import Source, each_row
from .tokenizing import Encoded, Rendered

Indices = NDArray[np.int64]

_BATCH = 50_000
"""The characters that are tokenized at once."""
_WINDOW = 32
"""The tokens of each row that are compared at once."""
_TAIL = 3
"""A template may write a line break or two after the token that stops a row."""
_ALIKE = "are left out, since their two sides are the same up to --max-seq-length"


class Dataset:
    """Rows of one or more sequences each. Those that lack a target are only counted.

    A sequence is cut after ``limit`` tokens, and then after its last target.

    Attributes:
        given: The length of every row that was given, before it was cut.
        kept: Whether each of those is kept.
        sequences: How many each row has.
        truncated: How many rows lost a target to the limit.
        emptied: How many lost all, or all in which their sequences differ.
        lengths: The length of the longest sequence of each row that is kept.
        counts: The targets of each.
        cut: Whether each lost a target to the limit.
        is_good: Whether each is one to learn. Only a label makes it false.
        checksum: It changes with any token or target.
        last_tokens: The ids that end whole rows: one of ``stops`` if it is at or near the end.
        adjustments: For each thing that was done to rows, how many. It follows "3 rows".
        ignored_columns: Those that some row has, and that were not used.
        has_replies: False if the rows are plain text.
    """

    def __init__(
        self, rows: Iterable[Sequence[Encoded]], limit: int, stops: Collection[int] = ()
    ) -> None:
        tokens, masks, bounds, given = array("i"), bytearray(), array("q", [0]), array("q")
        kept, cut, counts = bytearray(), bytearray(), array("q")
        self.truncated = self.emptied = 0
        self.sequences, self.has_replies = 1, True
        self.adjustments, self.ignored_columns = Counter[str](), list[str]()
        for row in rows:
            given.append(longest := max([len(sequence.tokens) for sequence in row]))
            ends = [sequence.mask.rfind(1, 1, limit) + 1 for sequence in row]
            is_kept, self.sequences = all(ends), len(row)
            is_cut = longest > limit and any(1 in sequence.mask[limit:] for sequence in row)
            if is_cut and is_kept and len(row) == 2:
                is_kept = row[0].tokens[:limit] != row[1].tokens[:limit]
                self.adjustments.update([] if is_kept else [_ALIKE])
            self.truncated += is_cut
            self.emptied += is_cut and not is_kept
            kept.append(is_kept)
            if is_kept:
                start = len(masks)
                for sequence, end in zip(row, ends, strict=True):
                    tokens.fromlist(sequence.tokens[:end])
                    masks += b"\0" + sequence.mask[1:end]  # Nothing predicts the first token.
                    bounds.append(len(masks))
                cut.append(is_cut)
                counts.append(masks.count(1, start))
        self._tokens, self._masks = np.frombuffer(tokens, np.int32), np.frombuffer(masks, np.bool_)
        self._bounds, self.given, self.counts = np.array(bounds), np.array(given), np.array(counts)
        self.kept, self.cut = np.frombuffer(kept, np.bool_), np.frombuffer(cut, np.bool_)
        self.is_good = np.ones(len(cut), np.bool_)
        self.lengths: Indices = np.diff(self._bounds).reshape(-1, self.sequences).max(1)
        self.checksum = zlib.crc32(bounds, zlib.crc32(masks, zlib.crc32(tokens)))
        self.last_tokens = self._last_tokens(list(stops))

    @classmethod
    def read(
        cls,
        split: str,
        sources: Sequence[Source],
        encode: Callable[[Row], Sequence[Rendered]],
        encoder: Encoder,
        config: Config,
    ) -> "Dataset":
        """Tokenize the rows of a split, and warn of those that are truncated or left out.

        Raises:
            Error: If a row is bad, or if there are rows but none has a target.
        """
        adjustments, remarks = Counter[str](), Counter[str]()
        ignored, has_replies = set[str](), True

        def encoded() -> Iterator[Sequence[Encoded]]:
            nonlocal has_replies
            done = 0
            for batch in _batches(each_row(sources, lambda row: (row, encode(row)), adjustments)):
                adjustments.update(each for row, _ in batch for each in row.adjustments)
                remarks.update(each for row, _ in batch for each in row.remarks)
                ignored.update(*(row.ignored for row, _ in batch))
                has_replies &= all(has_reply(sequences[0]) for _, sequences in batch)
                yield from encoder.tokenize([sequences for _, sequences in batch])
                events.emit(events.Working(f"Tokenizing {split}", done := done + len(batch)))

        dataset = cls(encoded(), config.max_seq_length, encoder.tokenizer.eos_token_ids)
        dataset.adjustments += adjustments
        dataset.ignored_columns, dataset.has_replies = sorted(ignored), has_replies
        for remark, count in remarks.items():
            events.warn(f"{count} of the {len(dataset.given)} {split} rows {remark}.")
        dataset.check_targets(split, config.max_seq_length)
        return dataset

    def check_targets(self, split: str, limit: int) -> None:
        """Warn of the rows that are truncated or left out, and raise if that leaves none."""
        given, fault, cure = len(self.given), "have no reply", "Add replies, or --train-on all"
        if self.sequences > 1:
            fault = "lack a reply or have the same one twice"
            cure = "Give each pair two replies that differ"
        if self.truncated:
            events.warn(
                f"--max-seq-length {limit} truncates {self.truncated} of the {given} "
                f"{split} rows, and leaves {self.emptied} without a target."
            )
        if silent := given - len(self) - self.emptied:
            events.warn(f"{silent} of the {given} {split} rows {fault}, and are left out.")
        if given and not len(self):
            cure = "Raise --max-seq-length" if self.emptied else cure
            raise Error(f"No {split} row has a target left. {cure}.")

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def greatest_token(self) -> int:
        """The greatest id, or -1 if there is none."""
        return int(self._tokens.max(initial=-1))

    def sequence(self, row: int, side: int = 0) -> tuple[Any, Any]:
        """Give the tokens and the mask of one sequence."""
        start, end = self._bounds[row * self.sequences + side :][:2]
        return self._tokens[start:end], self._masks[start:end]

    def window(self, rows: Indices, start: int, end: int) -> Any:
        """Give some tokens of these rows, with their sequences side by side. All must have them."""
        firsts = self._bounds[:-1].reshape(-1, self.sequences)[rows]
        windows = np.lib.stride_tricks.sliding_window_view(self._tokens, end - start)
        return windows[firsts + start].reshape(len(rows), -1)

    def common_length(self, rows: Indices, limit: int) -> int:
        """Count the tokens with which all sequences of these rows start, up to ``limit``."""
        for start in range(0, limit, _WINDOW):
            end = min(start + _WINDOW, limit)
            tokens = self.window(rows, start, end).reshape(-1, end - start)
            if (differs := (tokens != tokens[0]).any(0)).any():
                return start + int(differs.argmax())
        return limit

    def first_targets(self) -> Indices:
        """Give the place of each row's first target."""
        places = [self._masks[a:b].argmax() for a, b in pairwise(self._bounds.tolist())]
        firsts: Indices = np.array(places, np.int64).reshape(-1, self.sequences).min(1)
        return firsts

    def padded(self, rows: Indices, height: int, width: int) -> tuple[Any, Any]:
        """Give tokens and masks of the shape ``(height, sequences, width)``, filled up with 0."""
        tokens = np.zeros((height, self.sequences, width), np.int32)
        masks = np.zeros(tokens.shape, np.bool_)
        for i, j in np.ndindex(len(rows), self.sequences):
            own, mask = self.sequence(int(rows[i]), j)
            tokens[i, j, : len(own)], masks[i, j, : len(own)] = own, mask
        return tokens, masks

    def _last_tokens(self, stops: list[int]) -> set[int]:
        is_whole = ~self.cut.repeat(self.sequences)
        starts, ends = self._bounds[:-1][is_whole], self._bounds[1:][is_whole]
        last = self._tokens[ends - 1]
        for back in range(_TAIL, 0, -1):
            tokens = self._tokens[np.maximum(ends - back, starts)]
            last = np.where(np.isin(tokens, stops), tokens, last)
        return set(np.unique(last).tolist())


def _batches(
    rows: Iterable[tuple[Row, Sequence[Rendered]]],
) -> Iterator[list[tuple[Row, Sequence[Rendered]]]]:
    batch, size = [], 0
    for row in rows:
        batch.append(row)
        if (size := size + len(row[1][0].text)) >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
