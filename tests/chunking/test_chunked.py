import functools
import random

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from support import Tally, assert_close, assert_unchanged_by, count_operations, loss_and_state

from mlx_nn_utils import chunked_loss, chunked_map


def whole(fn, *arrays, chunk_size):
    return fn(*arrays)


def loop(fn, *arrays, chunk_size):
    starts = range(0, len(arrays[0]), chunk_size)
    return sum(fn(*(array[i : i + chunk_size] for array in arrays)) for i in starts)


HEADS = {
    "own": lambda model, h: model.head(h),
    "tied": lambda model, h: model.embed.as_linear(h),
    "quantized": lambda model, h: model.packed(h),
    "soft-capped": lambda model, h: 3 * mx.tanh(model.embed.as_linear(h) / 3),
}


def language_model():
    model = nn.Module()
    model.embed, model.head = nn.Embedding(20, 32), nn.Linear(32, 20)
    model.packed = nn.QuantizedLinear(32, 20, group_size=32)
    return model


@pytest.mark.parametrize(("seed", "compiled"), [(0, False), (1, False), (2, False), (3, True)])
@pytest.mark.parametrize("head", HEADS)
def test_equals_the_plain_loss(head, seed, compiled):
    rng = random.Random(seed)
    rows, size = rng.randint(1, 30), rng.randint(1, 12)

    def scenario(summed):
        model = language_model()

        def fn(h, targets, mask):
            return (nn.losses.cross_entropy(HEADS[head](model, h), targets) * mask).sum()

        def loss(tokens, targets):
            total = summed(fn, model.embed(tokens), targets, targets % 3 > 0, chunk_size=size)
            return mx.log1p(total)

        return loss_and_state(model, loss, *mx.random.randint(0, 20, (2, rows)), compiled=compiled)

    assert_unchanged_by(chunked_loss, scenario, plain=whole)


def test_draws_and_state_pass_from_chunk_to_chunk():
    def scenario(summed):
        model, seen = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.3)), [mx.array(1.0)]

        def fn(x):
            seen.append(seen[-1] * mx.cos(model(x).mean()))
            return model(x).square().sum() * seen[-1]

        x = mx.random.normal((7, 3))
        return loss_and_state(model, lambda: summed(fn, x, chunk_size=2) + seen[2]), seen

    assert_unchanged_by(chunked_loss, scenario, plain=loop)


def test_second_order_jvp_and_vmap():
    def scenario(summed):
        def loss(w, x):
            return summed(lambda x: mx.sin(x @ w).sum(), x, chunk_size=2)

        w, x = mx.random.normal((3, 2)), mx.random.normal((5, 3))
        return (
            mx.grad(lambda w: mx.grad(loss, 1)(w, x).square().sum())(w),
            mx.jvp(loss, [w, x], [mx.cos(w), mx.cos(x)]),
            mx.grad(lambda w: mx.vmap(lambda x: loss(w, x))(mx.stack([x, 2 * x])).prod())(w),
        )

    assert_unchanged_by(chunked_loss, scenario, 1e-4, plain=whole)


def test_one_forward_pass_without_a_gradient():
    tally, w = Tally(), mx.ones((3, 3))

    def fn(x):
        tally.tick()
        return (x @ w).sum()

    total = chunked_loss(fn, mx.ones((7, 3)), chunk_size=2)
    assert (tally.read(), count_operations(total, "Matmul"), total.item()) == (4, 4, 63)


def test_bfloat16_sums_keep_their_small_terms():
    def loss(w):
        return chunked_loss(lambda x: (x * w).sum(), mx.ones(512, mx.bfloat16), chunk_size=1)

    expected = mx.array(512.0), mx.array(512, mx.bfloat16)
    assert_close(mx.value_and_grad(loss)(mx.array(1, mx.bfloat16)), expected, 0)


def test_a_float16_sum_may_leave_the_range_of_float16():
    assert chunked_loss(mx.sum, mx.full(400, 256, mx.float16), chunk_size=100).item() == 102_400


def erf_head(w, x, summed):
    head = nn.Linear(3, 3, bias=False)
    head.weight = w
    return mx.sin(
        summed(lambda x, t: (mx.erf(head(x)) * t).sum(), x, mx.arange(8)[:, None], chunk_size=2)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_needs_no_second_forward_pass_and_a_value_needs_no_gradient(compiled):
    counts = []

    def counted(fn, *args):
        result = fn(*args, chunked_loss)
        counts.append([count_operations(result, name) for name in ("Erf", "Exp")])
        return result

    for fn in (erf_head, mx.value_and_grad(erf_head, (0, 1))):
        call = functools.partial(counted, fn)
        (mx.compile(call) if compiled else call)(mx.ones((3, 3)), mx.ones((8, 3)))
    assert counts == [[4, 0], [4, 4]]


def test_a_gradient_taken_early_has_the_right_derivatives():
    def scenario(summed):
        loss = functools.partial(erf_head, summed=summed)
        w, x, gradient = mx.random.normal((3, 3)), mx.random.normal((8, 3)), mx.grad(loss, 1)
        return (
            mx.grad(lambda w, x: gradient(w, x).square().sum(), (0, 1))(w, x),
            mx.jvp(gradient, [w, x], [mx.cos(w), mx.cos(x)]),
            mx.jvp(loss, [w, x], [mx.cos(w), mx.cos(x)]),
            mx.vmap(gradient, (None, 0))(w, mx.stack([x, 2 * x])),
            mx.grad(lambda w: mx.vmap(loss, (None, 0))(w, mx.stack([x, 2 * x])).prod())(w),
        )

    assert_unchanged_by(chunked_loss, scenario, 1e-4, plain=whole)


def test_a_frozen_weight_or_a_scalar_still_gets_a_gradient_on_demand():
    def scenario(summed):
        def loss(w, scale, x):
            head = nn.Linear(3, 3)
            head.weight = w
            head.freeze()
            return summed(lambda x: mx.sin(scale * head(x)).sum(), x, chunk_size=2)

        args = mx.random.normal((3, 3)), mx.array(2.0), mx.random.normal((5, 3))
        return [mx.grad(loss, wanted)(*args) for wanted in (0, 1, (1, 2), (0, 1, 2))]

    assert_unchanged_by(chunked_loss, scenario, plain=whole)


@pytest.mark.parametrize("size", [1, 3, 9])
def test_a_map_joins_the_rows(size):
    def scenario(mapped):
        model = language_model()

        def fn(h, targets):
            logits = HEADS["soft-capped"](model, h)
            return {"loss": nn.losses.cross_entropy(logits, targets), "top": logits.argmax(-1)}

        def loss(tokens, targets):
            rows = mapped(fn, model.embed(tokens), targets, chunk_size=size)
            return rows["loss"].cumsum().square().sum(), rows

        return loss_and_state(model, loss, *mx.random.randint(0, 20, (2, 7)))

    assert_unchanged_by(chunked_map, scenario, plain=whole)


def test_a_map_must_give_rows():
    with pytest.raises(ValueError, match=r"with the slice's 2 rows.*use chunked_loss"):
        chunked_map(mx.sum, mx.ones(3), chunk_size=2)


def test_a_tree_of_sums_and_no_rows():
    result = chunked_loss(
        lambda x: {"sum": x.sum(), "n": (x > 1).sum()}, mx.arange(5.0), chunk_size=2
    )
    assert_close(result, {"sum": mx.array(10.0), "n": mx.array(3)})
    assert chunked_loss(mx.sum, mx.zeros((0, 2)), chunk_size=2).item() == 0


@pytest.mark.parametrize(
    ("fn", "arrays", "size", "error", "message"),
    [
        (mx.sum, [mx.ones(3)], 0, ValueError, "chunk_size must be a whole number"),
        (mx.sum, [mx.ones(3)], 1.5, ValueError, "chunk_size must be a whole number"),
        (mx.inner, [mx.ones(3), mx.ones(4)], 2, ValueError, r"'x': \(3,\), 'aligned.0': \(4,\)"),
        (mx.inner, [mx.ones(3), np.ones(3)], 2, TypeError, r"mx\.array\(\)"),
        (mx.sum, [mx.array(1.0)], 2, ValueError, "no array with an axis"),
        (mx.max, [mx.ones(0)], 2, ValueError, "x has no rows"),
        (mx.sin, [mx.ones(3)], 2, ValueError, "Sum the loss"),
    ],
)
def test_bad_input(fn, arrays, size, error, message):
    with pytest.raises(error, match=message):
        chunked_loss(fn, *arrays, chunk_size=size)
