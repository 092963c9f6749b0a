import itertools

import mlx.core as mx
import numpy as np
import pytest
from ranks import error_of, on_ranks
from support import assert_close

from mlx_nn_utils import mark_sharding

pytestmark = pytest.mark.slow

WHOLE = np.arange(36, dtype=np.float32).reshape(6, 6) / 10
MOVES = list(itertools.product([None, 0, -1], repeat=2))


def part(array, axis, rank, size):
    return array if axis is None else np.split(array, size, axis)[rank]


def moving(group):
    results = []
    for source, axis in MOVES:

        def move(x, source=source, axis=axis):
            return mark_sharding(x, axis, source=source)

        def loss(x, axis=axis):
            return mark_sharding(mx.sin(move(x)), None, source=axis).sum()

        x = mx.array(part(WHOLE, source, group.rank(), group.size()))
        for build in (
            move,
            mx.compile(mx.grad(loss)),
            lambda x: mx.jvp(move, [x], [x])[1][0],
            lambda x: mx.vmap(move)(mx.stack([x, x]))[1],
        ):
            results.append(np.array(build(x)))
    return results, error_of(mark_sharding, mx.ones((7, 2)), 0)


@pytest.mark.parametrize("size", [2, 3])
def test_every_move_and_its_gradient(size):
    for rank, (results, error) in enumerate(on_ranks(size, moving)):
        expected = []
        for source, axis in MOVES:
            moved = part(WHOLE, axis, rank, size)
            expected += [moved, part(np.cos(WHOLE), source, rank, size), moved, moved]
        assert_close(results, expected)
        assert f"does not divide among {size} ranks" in error


def test_one_process():
    x = mx.ones((3, 2))
    assert mark_sharding(x, 0, source=1) is x
    with pytest.raises(ValueError, match="axis=2 is no axis"):
        mark_sharding(x, 2)
