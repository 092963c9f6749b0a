"""Each epoch has each row once, in batches that are mostly not padding."""

import numpy as np
import pytest

pytest.importorskip("mlx_nn_utils.finetune")

from mlx_nn_utils.finetune.data import (
    Dataset,
    Encoded,
    PrefixBatcher,
    Prefixes,
    prefixes_worth_sharing,
    with_fewest_widths,
)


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


def dataset_of(rows):
    return Dataset(([Encoded(list(row), bytearray([1] * len(row)))] for row in rows), 10**4)


def with_prefixes(seed, sizes=(40, 25, 11), loners=9):
    """Give shuffled rows, and the number of each one's prefix, or -1. All start with 8 tokens."""
    random = np.random.RandomState(seed)
    starts = [[1] * 8 + random.randint(2, 99, random.randint(50, 200)).tolist() for _ in sizes]
    tasks = random.permutation([*np.repeat(range(len(sizes)), sizes), *[-1] * loners])
    starts.append([1] * 8)
    return [starts[t] + random.randint(2, 99, random.randint(4, 40)).tolist() for t in tasks], tasks


def batcher_of(rows, size):
    dataset = dataset_of(rows)
    found = prefixes_worth_sharing(dataset, dataset.lengths - 3, size)
    return found, found and PrefixBatcher(dataset.lengths, size, found)


@pytest.mark.parametrize("seed", range(6))
def test_rows_of_one_prefix_come_together_in_a_well_mixed_epoch(seed):
    rows, tasks = with_prefixes(seed)
    found, batcher = batcher_of(rows, 4)
    epochs = [batcher.epoch(seed, number) for number in range(2)]
    for batches in epochs:
        assert sorted(np.concatenate(batches)) == list(range(len(rows)))
        assert sorted(map(len, batches))[1:] == [4] * (len(batches) - 1)
        for batch in batches:
            shared = found.of_batch(batch)
            assert shared == 0 or len({tuple(rows[row][: shared + 1]) for row in batch}) == 1
            assert shared >= found.least(4)
            assert batcher.width(batch) >= max(shared + 3, *(len(rows[row]) for row in batch))
        sharing = [tasks[batch[0]] for batch in batches if found.of_batch(batch)]
        assert len(sharing) >= 10 + 6 + 2
        assert np.count_nonzero(np.diff(sharing)) > len(sharing) / 3
    first, second = ({frozenset(batch.tolist()) for batch in batches} for batches in epochs)
    assert len(first & second) < len(first) / 4


def test_what_is_not_worth_sharing_changes_no_batch():
    random = np.random.RandomState(0)
    own = [random.randint(2, 99, 300).tolist() for _ in range(24)]
    assert not batcher_of([[1] * 24 + row[:9] for row in own], 4)[0]
    assert not batcher_of([[1] * 40 + row for row in own], 4)[0]
    assert not batcher_of(own * 8, 4)[0]


def test_nested_prefixes_that_would_add_as_much_padding_are_not_sorted_by():
    random = np.random.RandomState(0)
    text, sizes = random.randint(2, 99, 400).tolist(), random.lognormal(3, 1, (256, 2)).astype(int)
    rows = [[*text[: a + 9], 0, *text[: b + 9]] for a, b in sizes.clip(0, 300)]
    dataset = dataset_of(rows)
    assert Prefixes(dataset, dataset.lengths - 3, 4)
    assert not batcher_of(rows, 4)[0]
    assert batcher_of([[1] * 200 + row for row in rows], 4)[0].lengths.tolist() == [208]


def test_a_long_prefix_within_a_common_one():
    random = np.random.RandomState(0)
    documents = [[1] * 50 + random.randint(2, 99, 150).tolist() for _ in range(3)]
    rows = [document + [100 + i] * 9 for document in documents for i in range(5)]
    found, batcher = batcher_of(rows, 4)
    assert sorted(found.of_batch(batch) for batch in batcher.epoch(0, 0)) == [49, 199, 199, 199]
    assert (found.least(4), batcher_of(rows, 5)[0].least(5)) == (49, 199)
