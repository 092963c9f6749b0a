import functools
import time

import mlx.core as mx
import numpy as np
import pytest
from ranks import error_of, on_ranks
from support import assert_close, count_operations

from mlx_nn_utils import GradientAverager, average_gradients, trees

pytestmark = pytest.mark.slow


def gradients_of(rank):
    rng = np.random.default_rng(rank)

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32)

    return {
        "01": (draw(3, 2), []),
        "a.b": {"0": draw(), "none": draw(0, 2)},
        "large": draw(40, 30).T,
        "small": [draw(n) for n in range(1, 30)],
        "count": np.array([rank], np.int32),
    }


def averaging(group):
    rank = group.rank()
    tree = trees.map_leaves(mx.array, gradients_of(rank))
    averager = GradientAverager(bucket_size=512)
    poisoned = trees.map_leaves(lambda x: x * (float("nan") if rank == 0 else 1.0), tree)
    reordered = dict(sorted(tree.items(), reverse=rank % 2 == 1))
    half = [mx.array([40000, 65504, -65504, 2**-20], mx.float16)]
    return {
        "mean": averager(tree),
        "again": averager(tree),
        "compiled": mx.compile(lambda tree: GradientAverager(bucket_size=512)(tree))(tree),
        "reordered": GradientAverager(bucket_size=512)(reordered),
        "weighted": averager(tree, weight=2 + 30 * rank),
        "compiled weighted": mx.compile(lambda t, w: averager(t, w))(tree, mx.array(2 + 30 * rank)),
        "masked": averager(poisoned, weight=mx.array(rank)),
        "masked by a number": averager(poisoned, weight=rank),
        "bfloat16 wire": GradientAverager(communication_type=mx.bfloat16)(tree),
        "float16": [
            *averager(half),
            *averager(half, weight=1 + rank),
            *GradientAverager(communication_type=mx.float16)([half[0].astype(mx.float32)]),
        ],
    }


@functools.cache
def averaged(size):
    return on_ranks(size, averaging)


def mean_of(weights):
    parts = [gradients_of(rank) for rank in range(len(weights))]
    return trees.zip_map(lambda _, leaves: np.average(leaves, 0, weights), parts, "")


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize(
    ("name", "weight", "tolerance"),
    [
        *((name, lambda rank: 1, 1e-5) for name in ("mean", "again", "compiled", "reordered")),
        *((name, lambda rank: 2 + 30 * rank, 1e-5) for name in ("weighted", "compiled weighted")),
        *((name, lambda rank: rank, 1e-5) for name in ("masked", "masked by a number")),
        ("bfloat16 wire", lambda rank: 1, 5e-2),
    ],
)
def test_means_are_numpys_and_the_same_bits_on_every_rank(size, name, weight, tolerance):
    first, *others = (results[name] for results in averaged(size))
    assert_close(first, mean_of([weight(rank) for rank in range(size)]), tolerance)
    assert first["01"][1:] == ([],)
    for other in others:
        assert_close(other, first, 0)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_float16_does_not_overflow(size):
    for result in averaged(size)[0]["float16"]:
        np.testing.assert_allclose(result, [40000, 65504, -65504, 2**-20], rtol=1e-3, atol=2**-22)


def disagreeing(group):
    odd, averager = group.rank() == 2, GradientAverager()
    one = mx.ones(2)
    errors = [
        error_of(averager, {"a": one, "b": mx.ones(3) if odd else one}),
        error_of(averager, {"a": one, "b": one.astype(mx.float16) if odd else one}),
        error_of(averager, {"a": one, **({} if odd else {"b": one})}),
        error_of(averager, {"a": one, "b": None if odd else one}),
        error_of(averager, {"a": one}, weight=1 if odd else None),
        error_of(GradientAverager(bucket_size=4 if odd else 8), one),
        error_of(GradientAverager(communication_type=mx.float16 if odd else None), one),
        error_of(averager, {"a": one, "b": None}),
    ]
    return errors, averager([one * group.rank()])


def test_ranks_that_differ_all_raise_the_same_error_and_can_go_on():
    results = on_ranks(3, disagreeing)
    assert results[0][0] == results[1][0] == results[2][0]
    expected = [
        "b is float32 (2,) on rank 0 and float32 (3,) on rank 2",
        "b is float32 (2,) on rank 0 and float16 (2,) on rank 2",
        "b is float32 (2,) on rank 0 and missing on rank 2",
        "b is float32 (2,) on rank 0 and NoneType on rank 2",
        "the weight argument is not given on rank 0 and given on rank 2",
        "bucket_size is 8 on rank 0 and 4 on rank 2",
        "communication_type is None on rank 0 and mlx.core.float16 on rank 2",
        "TypeError: [GradientAverager] b is NoneType",
    ]
    for error, text in zip(results[0][0], expected, strict=True):
        assert text in error
    assert_close(results[0][1], [np.ones(2)])


def observed(group):
    sent, all_sum = [], mx.distributed.all_sum

    def spy(x, *, group, stream):
        sent.append((x.shape, str(x.dtype), stream != mx.default_stream(mx.default_device())))
        return all_sum(x, group=group, stream=stream)

    tree = [
        mx.ones(2),
        mx.ones(3, mx.bfloat16),
        mx.ones(4),
        mx.ones(5, mx.bfloat16),
        mx.ones((8, 8)),
    ]
    averager = GradientAverager(bucket_size=512)
    averager(tree)
    mx.distributed.all_sum, mx.distributed.all_gather = spy, None
    time.sleep(0.3 * group.rank())
    return sent, count_operations(averager(tree), "AllReduce")


def test_the_plan_is_made_once_and_nothing_is_left_waiting_on_the_network():
    sent, pending = on_ranks(2, observed)[0]
    assert sent == [
        ((8, 8), "mlx.core.float32", True),
        ((8,), "mlx.core.bfloat16", True),
        ((6,), "mlx.core.float32", True),
    ]
    assert pending == 0


def in_subgroups(group):
    half = group.split(group.rank() % 2)
    tree = [mx.array([float(group.rank())])]
    stream = mx.new_stream(mx.cpu)
    results = average_gradients(tree, half, communication_stream=stream)
    mx.eval(results)
    results += GradientAverager(half)(tree)
    return [result.item() for result in results]


def test_subgroups_on_mpi():
    assert on_ranks(4, in_subgroups, backend="mpi") == [[1, 1], [2, 2], [1, 1], [2, 2]]


def test_one_process_gets_its_input():
    tree = [mx.ones(1)]
    assert GradientAverager()(tree, weight=3) is tree


@pytest.mark.parametrize(
    ("options", "weight", "message"),
    [
        ({"bucket_size": 0}, None, "bucket_size"),
        ({"communication_type": mx.int8}, None, "communication_type"),
        ({"group": 2}, None, "group must come"),
        ({}, -1, "weight"),
        ({}, float("nan"), "weight"),
        ({}, mx.ones(2), "weight"),
    ],
)
def test_bad_arguments(options, weight, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GradientAverager(**options)([mx.ones(1)], weight)
