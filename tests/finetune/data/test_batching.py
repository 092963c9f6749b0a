"""Each epoch has each row once, in batches that are mostly not padding."""

import numpy as np
import pytest

pytest.importorskip("mlx_nn_utils.finetune")

from mlx_nn_utils.finetune.data import with_fewest_widths


def mixed(count):
    return np.random.default_rng(count).lognormal(5, 0.8, count).clip(12, 2048).astype(int)


@pytest.mark.parametrize(("count", "size"), [(1, 4), (7, 2), (10, 4), (23, 4), (1001, 16)])
def test_each_epoch_has_each_row_once_in_other_batches(count, size):
    batcher = with_fewest_widths(mixed(count), size)
    epochs = [batcher.epoch(0, number) for number in range(4)]
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(range(count))
        assert sorted(map(len, batches))[1:] == [size] * (len(batcher) - 1)
    kinds = {frozenset(map(frozenset, batches)) for batches in epochs}
    assert len(kinds) > 1 or count == 1


@pytest.mark.parametrize(("count", "size"), [(200, 4), (2000, 8), (50000, 32)])
def test_there_is_little_padding_in_few_widths(count, size):
    lengths = mixed(count)
    batcher = with_fewest_widths(lengths, size)
    batches = batcher.epoch(3, 1)
    widths = np.array([batcher.width(rows) for rows in batches])
    assert all(lengths[rows].max() <= width for rows, width in zip(batches, widths, strict=True))
    assert 1 - lengths.sum() / (widths @ list(map(len, batches))) < 0.15
    assert len(set(widths)) <= 24
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.4
