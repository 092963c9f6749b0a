"""The invariant: against the plain call, nothing observable changes."""

import collections
import dataclasses
import functools
import gc
import itertools
import random
import types
import weakref

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from support import (
    Block,
    Tally,
    assert_close,
    assert_unchanged_by,
    count_operations,
    loss_and_state,
)

from mlx_nn_utils import policies, remat, value_and_grad

SHARED = {}
SCALE = 1.0


@pytest.fixture(params=[policies.nothing_saveable, policies.dots_saveable, lambda path, m: True])
def wrap(request):
    return functools.partial(remat, policy=request.param)


def test_runs_once_forward_and_once_backward():
    tally = Tally()

    def fn(x):
        tally.tick()
        return mx.sin(x).sum()

    remat(fn)(mx.ones(2))
    assert tally.read() == 1
    assert count_operations(mx.grad(remat(fn))(mx.ones(2)), "Cos") == 1
    assert tally.read() == 3


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_and_batch_statistics(wrap, compiled):
    def scenario(wrap):
        model = Block(batch_norm=True)
        x = mx.random.normal((6, 8))
        return loss_and_state(
            model, lambda x: wrap(model)(wrap(model)(x)).square().sum(), x, compiled=compiled
        )

    assert_unchanged_by(wrap, scenario)


def test_stock_checkpoint_fails_the_same_comparison():
    def scenario(wrap):
        model = Block()
        return loss_and_state(
            model, lambda x: wrap(model)(x).square().sum(), mx.random.normal((6, 8))
        )

    with pytest.raises(AssertionError):
        assert_unchanged_by(nn.utils.checkpoint, scenario)


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    w: mx.array

    def __call__(self, x):
        return x * self.w


def through_global(w):
    SHARED["w"] = w
    return lambda x: x * SHARED["w"]


def through_class(w):
    class Holder:
        weight = w

        @classmethod
        def apply(cls, x):
            return x * cls.weight

    return Holder.apply


def through_library_module(w):
    """No snapshot follows names inside an installed or standard module."""
    types.hidden_for_test = w
    return lambda x: x * types.hidden_for_test


def through(container, get):
    return lambda x: x * get(container)


ROUTES = {
    "closure": lambda w: lambda x: x * w,
    "default": lambda w: lambda x, w=w: x * w,
    "keyword default": lambda w: lambda x, *, w=w: x * w,
    "partial": lambda w: functools.partial(mx.multiply, w),
    "bound method": lambda w: w.__mul__,
    "slots": Slotted,
    "global": through_global,
    "class": through_class,
    "tuple": lambda w: through(((w,),), lambda c: c[0][0]),
    "deque": lambda w: through(collections.deque([w]), lambda c: c[0]),
    "ordered": lambda w: through(collections.OrderedDict(w=w), lambda c: c["w"]),
    "namespace": lambda w: through(types.SimpleNamespace(w=w), lambda c: c.w),
    "proxy": lambda w: through(types.MappingProxyType({"w": w}), lambda c: c["w"]),
    "compiled": lambda w: mx.compile(lambda x: x * w),
    "iterator": lambda w: through(itertools.repeat(w), next),
    "library module": through_library_module,
}


@pytest.mark.parametrize("route", ROUTES)
def test_array_reached_without_being_passed(route):
    def loss(w, x):
        return mx.sin(remat(ROUTES[route](w))(x))

    w, x = mx.array(2.0), mx.array(3.0)
    assert_close(mx.grad(loss, (0, 1))(w, x), [3 * np.cos(6.0), 2 * np.cos(6.0)])
    assert_close(mx.jvp(loss, [w, x], [mx.array(1.0)] * 2)[1], [5 * np.cos(6.0)])


def test_params_names_what_no_snapshot_finds():
    def gradient(declare):
        def loss(w):
            fn = through(itertools.repeat(w), next)
            return remat(lambda x: mx.exp(fn(x)), params=[w] if declare else None)(mx.array(1.0))

        return mx.grad(loss)(mx.array(2.0))

    assert count_operations(gradient(True), "Exp") == 2
    assert count_operations(gradient(False), "Exp") == 1
    assert_close([gradient(True), gradient(False)], [np.exp(2.0)] * 2)


class Cache:
    def __init__(self):
        self.keys, self.offset, self.log = mx.zeros((4, 8)), 0, []

    def update(self, keys):
        self.keys[self.offset : self.offset + len(keys)] = keys
        self.offset += len(keys)
        self.log.append(keys.square().mean())
        return self.keys[: self.offset]


def test_writes_happen_once_and_carry_gradients(wrap):
    def scenario(wrap):
        model, cache = Block(), Cache()
        attend = wrap(lambda x, cache: (x @ cache.update(model(x)).T).sum())

        def loss(x):
            return attend(x[:2], cache) + attend(x[2:], cache) + sum(cache.log) + cache.keys.sum()

        return loss_and_state(model, loss, mx.random.normal((4, 8))), vars(cache)

    _, cache = assert_unchanged_by(wrap, scenario)
    assert (cache["offset"], len(cache["log"])) == (4, 2)


def test_arguments_written_in_place():
    def scenario(wrap):
        def fn(h, other, box):
            h *= mx.sin(h)
            other[:] = box["same"]
            box["made"] = h + 1
            del box["gone"]
            return h

        def loss(x):
            h, other, box = x * 2, mx.zeros(3), {"same": x * 3, "gone": 1}
            assert wrap(fn)(h, other, box) is h
            assert list(box) == ["same", "made"]
            return (h * other * box["made"]).sum()

        return mx.value_and_grad(loss)(mx.arange(3.0))

    assert_unchanged_by(remat, scenario)


def test_arrays_changed_in_place_after_the_call():
    def scenario(wrap):
        def loss(x):
            h, mask = x * 2, mx.ones(3)
            y = wrap(lambda h: mx.sin(h * mask))(h)
            h += 1
            mask[0] = 5
            y *= h
            return (y * mask).sum()

        return mx.grad(loss)(mx.arange(3.0))

    assert_unchanged_by(remat, scenario)


def test_state_that_changes_before_backward(wrap):
    def scenario(wrap):
        global SCALE
        SCALE = 2.0
        model, table = Block(), np.full(8, 2.0, np.float32)
        model.gain = 3.0

        def loss(x):
            global SCALE
            for power in (1, 2):
                x = wrap(lambda x: model(x, model.gain * SCALE) * mx.array(table) / power)(x)  # noqa: B023
            model.gain, SCALE, table[:] = 5.0, 7.0, 9.0
            model.eval()
            return x.square().mean()

        result = loss_and_state(model, loss, mx.random.normal((4, 8)))
        return result, model.gain, model.training, SCALE, table

    assert_unchanged_by(wrap, scenario)


def test_python_and_numpy_random_draws():
    def scenario(wrap):
        random.seed(0)
        np.random.seed(0)
        own = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1)]

        def draw():
            return random.random() + np.random.rand() + sum(source.random() for source in own)

        return mx.grad(lambda x: wrap(lambda x: x * draw())(x) * draw())(mx.array(1.0)), draw()

    assert_unchanged_by(remat, scenario)


def test_counters_in_cells_globals_and_classes_count_once():
    class Counted:
        calls = 0

    calls, SHARED["calls"] = 0, []

    def fn(x):
        nonlocal calls
        calls += 1
        Counted.calls += 1
        SHARED["calls"].append(calls)
        return x * calls * Counted.calls

    assert mx.grad(lambda x: remat(fn)(remat(fn)(x)))(mx.array(1.0)).item() == 4
    assert (calls, Counted.calls, SHARED["calls"]) == (2, 2, [1, 2])


def test_results_of_any_type():
    pair = collections.namedtuple("pair", "first second")

    def scenario(wrap):
        def fn(x, label):
            y = mx.sin(x)
            return pair(y, y), Slotted(mx.cos(x)), mx.stop_gradient(x), mx.argmax(x), x, label

        def loss(x):
            both, box, constant, index, same, label = wrap(fn)(x, label="name")
            assert (same is x, label) == (True, "name")
            return (both.first + 2 * both.second + box.w * constant).sum() + x[
                mx.stop_gradient(index)
            ]

        return mx.grad(loss)(mx.arange(3.0))

    assert_unchanged_by(remat, scenario)
    assert remat(lambda x: "no array")(mx.ones(1)) == "no array"
    assert remat(lambda: mx.ones(2))().tolist() == [1, 1]


def test_unused_output_with_an_infinite_slope_gives_no_nan():
    def loss(x):
        return remat(lambda x: (x * 2, mx.sqrt(x.square().sum())))(x)[0].sum()

    assert mx.grad(loss)(mx.zeros(2)).tolist() == [2, 2]


def test_inputs_that_need_no_gradient_are_not_differentiated():
    @mx.custom_function
    def forward_only(x):
        return x + 1

    @forward_only.vjp
    def refuse(*_):
        raise NotImplementedError

    def loss(x, constant):
        return remat(lambda x, c: (x * forward_only(c)).sum())(x, constant)

    assert mx.grad(loss)(mx.ones(2), mx.ones(2)).tolist() == [2, 2]


def test_arrays_that_are_reached_but_unused_stay_out_of_the_graph():
    box = {"used": mx.ones(2), "unused": mx.erf(mx.ones(2))}
    assert count_operations(remat(lambda x: x * box["used"])(mx.ones(2)), "Erf") == 0


def penalty(fn):
    return lambda x: mx.grad(lambda x: fn(x).square().sum())(x).square().sum()


def tangent(fn):
    return lambda x: mx.jvp(fn, [x], [mx.cos(x)])[1][0].square().sum()


TRANSFORMS = {
    "gradient penalty": penalty,
    "third order": lambda fn: penalty(penalty(fn)),
    "jvp": tangent,
    "Hessian-vector product": lambda fn: tangent(mx.grad(lambda x: fn(x).square().sum())),
    "vmap": lambda fn: lambda x: mx.vmap(fn)(x).square().sum(),
    "vmap along axis 1": lambda fn: lambda x: mx.vmap(fn, 1, 1)(x.T).square().sum(),
    "per-example gradients": lambda fn: lambda x: mx.vmap(penalty(fn))(x).sum(),
    "inner compile": lambda fn: lambda x: mx.compile(fn)(x).square().sum(),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_under_other_transforms(wrap, name):
    def scenario(wrap):
        model = Block().mlp
        fn = TRANSFORMS[name](wrap(lambda x: mx.sin(wrap(model)(x)) * x))
        return loss_and_state(model, fn, mx.random.normal((3, 8)))

    assert_unchanged_by(wrap, scenario, 1e-4)


def test_transforms_inside_the_function(wrap):
    def scenario(wrap):
        model = Block().mlp
        return loss_and_state(model, wrap(penalty(model)), mx.random.normal((3, 8)))

    assert_unchanged_by(wrap, scenario, 1e-4)


def test_control_flow_on_values():
    def scenario(wrap):
        fn = wrap(lambda x, limit: mx.sin(x) if (x > limit).item() else mx.cos(x))
        return [mx.grad(lambda x: fn(x * 2, mx.array(3.0)))(mx.array(v)) for v in (1.0, 2.0)]

    assert_unchanged_by(remat, scenario)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_half_precision_is_bit_exact(wrap, dtype):
    def scenario(wrap):
        model = Block()
        model.set_dtype(dtype)
        x = mx.random.normal((4, 8)).astype(dtype)
        return loss_and_state(model, lambda x: wrap(model)(x).square().mean(), x)

    assert_unchanged_by(wrap, scenario, 0)


def test_integer_inputs_and_frozen_quantized_and_unused_layers(wrap):
    def scenario(wrap):
        model = nn.Module()
        model.embed, model.unused = nn.Embedding(5, 32), nn.Linear(2, 2)
        model.packed = nn.QuantizedLinear(32, 32, group_size=32)
        model.frozen, model.head = nn.Linear(32, 32).freeze(), nn.Linear(32, 5)

        def loss(tokens, labels):
            logits = model.head(model.frozen(model.packed(model.embed(tokens))))
            return nn.losses.cross_entropy(logits, labels, reduction="mean")

        return loss_and_state(model, wrap(loss), mx.array([0, 3, 3]), mx.array([1, 2, 4]))

    assert_unchanged_by(wrap, scenario)


@pytest.mark.parametrize("failing_run", [None, 0, 1])
def test_module_keeps_its_own_arrays(wrap, failing_run):
    model, runs = Block(), itertools.count()
    before = tree_flatten(model.parameters())
    values = [np.array(array) for _, array in before]

    def fn(x):
        y = model(x).sum()
        if next(runs) == failing_run:
            raise KeyError("mine")
        return y

    step = mx.compile(value_and_grad(model, wrap(fn)))
    if failing_run is None:
        mx.eval(step(mx.ones((2, 8))))
    else:
        with pytest.raises(KeyError, match="mine"):
            step(mx.ones((2, 8)))
    after = tree_flatten(model.parameters())
    assert all(a is b for (_, a), (_, b) in zip(before, after, strict=True))
    assert_close([array for _, array in after], values, 0)
    assert [type(module) for module in model.modules()] == [type(m) for m in Block().modules()]


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x.astype(mx.float16)])
def test_a_recomputation_that_differs_raises(change):
    steps = iter([mx.sin, change])
    with pytest.raises(RuntimeError, match=r"\[remat\].*shapes and dtypes.*pass the value in"):
        mx.grad(lambda x: remat(lambda x: next(steps)(x))(x).sum())(mx.ones(3))


def test_nothing_is_held_after_evaluation_even_without_the_garbage_collector(wrap):
    model, witness = Block(), Block()
    gone = weakref.ref(witness)
    gc.disable()
    try:
        fn = wrap(lambda x, other: other(model(x)).sum())
        result = value_and_grad(model, fn)(
            mx.ones((2, 8)), types.MethodType(Block.__call__, witness)
        )
        mx.eval(result)
        del witness
        assert gone() is None
    finally:
        gc.enable()


def test_disabled_is_the_function_itself():
    assert remat(mx.sin, enabled=False) is mx.sin


@pytest.mark.parametrize(
    ("fn", "policy", "message"),
    [(3, policies.dots_saveable, "function or a callable"), (mx.sin, "dots", "A policy is")],
)
def test_bad_arguments(fn, policy, message):
    with pytest.raises(TypeError, match=message):
        remat(fn, policy=policy)
