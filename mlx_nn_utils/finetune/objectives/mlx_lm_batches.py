"""mlx-lm's own tokens, masks and batches, with their faults, to reproduce its runs."""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.tuner.datasets import CacheDataset, create_dataset, load_dataset
from mlx_lm.tuner.trainer import iterate_batches

from ...lm.losses import NextTokenLoss
from ..data import files, formats
from ..data.encoding import NO_TEMPLATE, Encoded
from ..data.examples import Examples
from ..errors import Error, refusing
from ..options import Options
from .base import Arguments
from .sft import Supervised

_PADDING, _MOST_HALVINGS = 32, 3


class MlxLmBatches(Supervised):
    """A batch is its tokens, each row's span of targets, and the most that so many rows have."""

    def __init__(self, sources: files.Sources, tokenizer: Any, options: Options) -> None:
        self._datasets = dict[str, _Tokenized]()
        super().__init__(sources, tokenizer, options)
        np.random.seed(options.seed)

    def batches(self) -> Iterator[Any]:
        np.random.seed(self._options.seed)
        return self._iterate("train", loop=True)

    def held_out(self, split: str, count: int) -> Iterator[Any]:
        return islice(self._iterate(split, loop=False), None if count < 0 else count)

    def collate(self, split: str, batches: list[Any]) -> Arguments:
        width = max(tokens.shape[1] for tokens, _ in batches)
        padded = [mx.pad(tokens, [(0, 0), (0, width - tokens.shape[1])]) for tokens, _ in batches]
        spans = [each for _, each in batches]
        bound = _most_targets(spans, width) if self._options.mask_prompt else None
        return mx.concatenate(padded), mx.concatenate(spans), bound, len(spans[0])

    def largest(self, rows: int, length: int) -> Arguments:
        return mx.ones((rows, length), mx.int32), mx.array([[0, length]] * rows), None, rows

    @staticmethod
    def loss(head: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        tokens, spans, bound, rows = arguments
        bound = bound and max(bound * math.ceil(len(tokens) / rows), head.chunk_size)
        return head.with_max_targets(bound, model, tokens, spans)

    @property
    def updates_per_epoch(self) -> float:
        batches: int = len(self._datasets["train"]) // self._options.batch_size
        return batches / int(self._options.grad_accumulation_steps)

    @property
    def longest(self) -> int:
        longest = max(int(self.sets[split].given.max(initial=0)) for split in ("train", "valid"))
        return min(1 + _PADDING * math.ceil(longest / _PADDING), int(self._options.max_seq_length))

    def checksums(self) -> list[int]:
        each = [self._datasets[split].rows for split in ("train", "valid")]
        return [_checksum([_checksum(row) for row in rows]) for rows in each]

    def _iterate(self, split: str, loop: bool) -> Iterator[Any]:
        sizes = self._options.batch_size, self._options.max_seq_length
        yield from iterate_batches(self._datasets[split], *sizes, loop=loop, comm_group=self._world)

    def _examples(self, split: str, sources: list[files.Source]) -> Examples:
        options, limit = self._options, self._options.max_seq_length
        if sources and not files.is_local(options):
            with refusing("Cannot load the dataset", OSError, ValueError):
                dataset = load_dataset(options, self.tokenizer)[files.SPLITS.index(split)]
        else:
            rows = list(files.each_row(sources, self._as_mlx_lm_reads))
            dataset = rows and create_dataset(rows, self.tokenizer, options)
        if 0 < len(dataset) < options.batch_size:
            raise Error(
                f"The {split} set has {len(dataset)} rows, fewer than --batch-size "
                f"{options.batch_size}. Add rows, lower it, or leave --mlx-lm-batches out."
            )
        process = partial(_processed, dataset, iter(range(len(dataset))))
        whole = list(files.each_row(sources, process)) if len(dataset) else []
        self._datasets[split] = _Tokenized(dataset, [(t[:limit], offset) for t, offset in whole])
        masks = ((t, bytearray(offset) + b"\1" * (len(t) - offset)) for t, offset in whole)
        return Examples(([Encoded(t, mask[: len(t)])] for t, mask in masks), limit)

    def _as_mlx_lm_reads(self, row: Any, first: Any, options: Options) -> Any:
        chat = formats.parse(row, first, options)
        if isinstance(chat, str):
            return row
        if not self.tokenizer.has_chat_template:
            raise formats.BadRow(NO_TEMPLATE)
        key = formats.feature(options, "chat")
        is_known = chat.is_plain or (key in first and all("role" in turn for turn in row[key]))
        return row if is_known else {key: chat.messages, "tools": chat.tools}


class _Tokenized(CacheDataset):
    """Rows that are tokenized and truncated, and that sort as mlx-lm's own dataset does."""

    def __init__(self, dataset: Any, rows: list[tuple[list[int], int]]) -> None:
        super().__init__(dataset)
        self.rows = rows

    def __getitem__(self, idx: int) -> tuple[list[int], int]:
        return self.rows[idx]


def _processed(dataset: Any, numbers: Iterator[int], *_: Any) -> Any:
    try:
        return dataset.process(dataset[next(numbers)])
    except Exception as error:
        raise formats.BadRow(f"the tokenizer cannot take this row ({error!r})") from None


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(value).encode())


def _most_targets(lengths: list[mx.array], width: int) -> int:
    """Bound each batch's targets by a half, a quarter or an eighth of it. Each bound is a trace."""
    spans = [np.array(each) for each in lengths]
    most = max(np.maximum(each[:, 1] - each[:, 0] + 1, 0).sum() for each in spans)
    bounds = [len(spans[0]) * (width - 1) >> halvings for halvings in range(_MOST_HALVINGS + 1)]
    return min([bound for bound in bounds if bound >= most] or bounds[:1])
