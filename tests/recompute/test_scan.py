import itertools
import random

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten, tree_map
from support import Block, assert_close, assert_unchanged_by, count_operations, loss_and_state

from mlx_nn_utils import scan


def loop(fn, carry, xs, segment_size=None):
    ys = []
    for i in range(len(tree_flatten(xs)[0][1])):
        carry, y = fn(carry, tree_map(lambda leaf, i=i: leaf[i], xs))
        ys.append(y)
    return carry, None if ys[0] is None else tree_map(lambda *rows: mx.stack(rows), *ys)


@pytest.mark.parametrize("seed", range(16))
def test_equals_the_loop(seed):
    rng = random.Random(seed)
    length, size = rng.randint(1, 14), rng.choice([None, 1, 3, 20])

    def scenario(run):
        cell = Block(batch_norm=seed % 2 == 1)

        def step(carry, x):
            h = mx.tanh(cell(carry["h"] + x[0] * x[1]))
            carry = {"h": h, "steps": carry["steps"] + 1, "constant": carry["constant"]}
            return carry, {"mean": h.mean(0) * carry["constant"], "best": h.argmax()}

        def loss(inputs):
            init = {"h": inputs[0], "steps": mx.array(0), "constant": cell.norm.weight}
            carry, ys = run(step, init, (inputs, mx.arange(length)), segment_size=size)
            return carry["h"].sum() + ys["mean"].square().sum(), carry, ys

        return loss_and_state(cell, loss, mx.random.normal((length, 4, 8)), compiled=seed < 3)

    assert_unchanged_by(scan, scenario, 2e-4, plain=loop)


def test_other_transforms_and_an_array_that_no_snapshot_finds():
    def scenario(run):
        def loss(w, xs):
            hidden = itertools.repeat(w)
            return run(lambda c, x: (mx.sin(c * x + next(hidden)), None), mx.array(0.5), xs)[0]

        w, xs = mx.array(0.3), mx.random.normal((7,))
        return (
            mx.grad(loss)(w, xs),
            mx.grad(loss, (0, 1))(w, xs),
            mx.grad(lambda xs: mx.grad(loss, 1)(w, xs).square().sum())(xs),
            mx.jvp(loss, [w, xs], [w, xs]),
            mx.vmap(lambda xs: mx.grad(loss, 1)(w, xs))(mx.stack([xs, -xs])),
        )

    assert_unchanged_by(scan, scenario, 1e-4, plain=loop)


def test_each_step_is_recomputed_once():
    def loss(xs):
        carry, ys = scan(lambda c, x: (mx.erf(c + x), None), mx.array(0.0), xs)
        assert ys is None
        return carry

    # The slope of erf needs only its input, so no gradient needs a segment's last result.
    assert count_operations(mx.value_and_grad(loss)(mx.ones(16)), "Erf") == 16 + 16 - 4


@pytest.mark.parametrize("transform", [lambda fn: fn, mx.compile])
@pytest.mark.slow
def test_a_long_recurrence_overflows_no_stack(transform):
    def loss(xs):
        return scan(lambda c, x: (mx.maximum(c, x).reshape(1, 1)[0], None), mx.zeros(1), xs)[0][0]

    xs = mx.arange(1.0, 10_001.0)
    assert_close(transform(mx.grad(loss))(xs), (xs == 10_000).astype(mx.float32))


@pytest.mark.parametrize(
    ("fn", "xs", "size", "error", "message"),
    [
        (lambda c, x: (c, x), mx.zeros(0), None, ValueError, "xs is empty"),
        (lambda c, x: (c, x), [mx.ones(2), mx.ones(3)], None, ValueError, "one length"),
        (lambda c, x: (c, x), mx.ones(2), 0, ValueError, "segment_size"),
        (lambda c, x: x, mx.ones(2), None, TypeError, r"Return \(carry, None\)"),
        (lambda c, x: (c + 1, mx.ones(c)), mx.ones(2), None, ValueError, "y must keep one shape"),
    ],
)
def test_bad_input(fn, xs, size, error, message):
    with pytest.raises(error, match=message):
        scan(fn, 1, xs, segment_size=size)
