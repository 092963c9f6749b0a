"""Without any option, 16-bit weights learn as they do with master weights."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_map
from support import (
    OPTIMIZERS,
    TokenModel,
    active,
    assert_close,
    scalar_model,
    token_batch,
    token_loss,
)

from mlx_nn_utils import make_train_step
from mlx_nn_utils.optimizers import Adam8bit
from mlx_nn_utils.training.update import halves as stage

halves = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)


class Own(optim.Optimizer):
    """Counts no steps, writes in place, and keeps a tuple with a copy of the weight."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def init_single(self, parameter, state):
        state["pair"] = mx.zeros_like(parameter), parameter

    def apply_single(self, gradient, parameter, state):
        squares = state["pair"][0]
        squares += gradient.square()
        return parameter - self.rate * gradient / (squares.sqrt() + 1e-12)

    def apply_gradients(self, gradients, parameters):
        return tree_map(self.apply_single, gradients, parameters, self.state)


def multi(rate):
    return optim.MultiOptimizer([Adam8bit(rate), optim.Adam(rate)], [lambda _, w: w.ndim == 1])


SMALL_STEPS = {
    **{name: getattr(optim, name) for name in ("Adam", "AdamW", "Adamax", "RMSprop", "Lion")},
    "Adagrad": lambda rate: optim.Adagrad(3 * rate),
    "SGD": lambda rate: optim.SGD(rate * 1e7, 0.5),
    "AdaDelta": lambda rate: optim.AdaDelta(rate * 1e7),
    "Adafactor": lambda rate: optim.Adafactor(rate, beta_1=0.5, relative_step=False),
    "Muon": lambda rate: optim.Muon(8 * rate, weight_decay=0),
    "Adam8bit": Adam8bit,
    "MultiOptimizer": multi,
    "Own": lambda rate: Own(3 * rate),
}


def linear_loss(model, gradients):
    return sum((model[name] * g).sum() for name, g in gradients.items())


@halves
@pytest.mark.parametrize("name", SMALL_STEPS)
def test_updates_far_below_the_gap_make_the_progress_of_float32(name, dtype):
    """The gradients are about 1e-7, which float16 barely holds, and their squares not at all."""
    start = {"w": mx.random.uniform(0.9, 1.1, (64, 128)), "b": mx.ones(8192)}
    if name == "Muon":  # It gives a vector a plain step, which such gradients leave at 0.
        del start["b"]
    start = tree_map(lambda x: x.astype(dtype).astype(mx.float32), start)
    gradients = tree_map(lambda x: mx.random.normal(x.shape) * 1e-7, start)
    model, exact = scalar_model(**tree_map(lambda x: x.astype(dtype), start)), start
    ours, theirs = (SMALL_STEPS[name](mx.finfo(dtype).eps / 16) for _ in "ab")
    step = make_train_step(model, linear_loss, ours)
    theirs.init(start)
    for _ in range(16):
        assert not step(gradients).skipped
        exact = theirs.apply_gradients(gradients, exact)
    for key, g in gradients.items():
        progress, truth = (((start[key] - x[key]) * g).sum().item() for x in (model, exact))
        assert progress / truth == pytest.approx(1, abs=0.05)
        assert model[key].dtype == dtype
    assert name in ("Adam8bit", "MultiOptimizer") or all(
        x.itemsize == 2 for _, x in tree_flatten(ours.state) if x.ndim
    )


@halves
def test_adams_second_moment_decays_and_has_the_range_of_float32(dtype):
    model, optimizer = scalar_model(w=mx.ones(4096, dtype)), optim.Adam(0.0)
    step = make_train_step(model, linear_loss, optimizer)
    assert not any(step({"w": mx.array(g)}).skipped for g in [1e4] + [0.0] * 100)
    mean = optimizer.state["w"]["v"].astype(mx.float32).mean().item()
    assert mean == pytest.approx(1e5 * 0.999**100, rel=5e-3)


@halves
def test_a_weight_without_an_update_keeps_its_bits(make, dtype):
    start = mx.array([-mx.inf, -0.0, 0.0, 1.0, -2.0, 6e-8, 0.3, 65000]).astype(dtype)
    model = scalar_model(idle=mx.array(start), w=mx.ones(2, dtype), none=mx.zeros((0, 2), dtype))
    step = make(model, lambda m: m.w.sum(), optim.Adam(0.01))
    assert not any(step().skipped for _ in range(8))
    assert_close(model.idle.view(mx.uint16), start.view(mx.uint16))


def test_a_copy_of_a_float16_weight_in_the_state_keeps_its_precision():
    start = mx.random.normal((9,)).astype(mx.float16)
    optimizer = Own(0.1)
    make_train_step(scalar_model(w=mx.array(start)), lambda m: m.w.sum(), optimizer)()
    assert_close(optimizer.state["w"]["pair"], (mx.ones(9, mx.bfloat16), start), 0)


@pytest.mark.parametrize("master_weights", [False, True])
def test_a_filter_sees_the_dtype_of_the_weight(make, master_weights):
    model = scalar_model(half=mx.ones(1, mx.bfloat16), full=mx.ones(1))
    parts = [optim.SGD(0.5), optim.SGD(0.25)]
    optimizer = optim.MultiOptimizer(parts, [lambda _, w: w.dtype == mx.bfloat16])
    step = make(model, lambda m: (m.half + m.full).sum(), optimizer, master_weights=master_weights)
    assert not any(step().skipped for _ in range(2))
    assert (model.half.item(), model.full.item()) == (0, 0.5)


def build(dtype, optimizer, **options):
    mx.random.seed(0)
    model = TokenModel(0.1)
    model.set_dtype(dtype)
    model.blocks[0].norm.set_dtype(mx.float32)
    model.blocks[1].mlp.layers[0].weight = model.blocks[0].mlp.layers[0].weight
    options = {"compile": False, "tied": True, **options}
    return model, make_train_step(model, token_loss, optimizer, **options)


@halves
def test_the_random_numbers_are_those_of_float32(dtype):
    def draw_after(dtype):
        build(dtype, optim.Adam(1e-3))[1](*token_batch(0))
        return mx.random.uniform().item()

    assert draw_after(dtype) == draw_after(mx.float32)


@halves
@pytest.mark.parametrize("kind", [optim.Adam, Own])
def test_a_resumed_run_ends_on_the_same_bits(kind, dtype, tmp_path):
    model, step = build(dtype, optimizer := kind(1e-3))
    model.embed.freeze()
    for i in range(3):
        step(*token_batch(i))
        model.unfreeze()
    step.save(tmp_path)
    results = [tuple(step(*token_batch(i))) for i in range(2)]
    resumed, its_step = build(dtype, its_optimizer := kind(1e-3))
    its_step.load(tmp_path)
    assert_close([tuple(its_step(*token_batch(i))) for i in range(2)], results, 0)
    assert_close(
        [resumed.parameters(), its_optimizer.state], [model.parameters(), optimizer.state], 0
    )


def test_a_new_step_function_does_not_repeat_the_noise():
    model, optimizer = scalar_model(w=mx.ones(1024, mx.bfloat16)), optim.SGD(2**-10)
    for _ in range(32):
        make_train_step(model, lambda m: m.w.sum(), optimizer, compile=False)()
    assert (model.w == 1).mean() < 0.01


@halves
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_cutting_weights_into_rows_changes_no_bit(name, dtype, monkeypatch):
    def train(**options):
        model, step = build(dtype, optimizer := OPTIMIZERS[name](), max_grad_norm=0.1, **options)
        for i in range(3):
            step(*token_batch(i))
        return model.parameters(), optimizer.state

    whole = train()
    monkeypatch.setattr(stage, "entries_to_widen", lambda _: 40)
    assert_close(train(compile=name == "AdamW", update_in_backward=name == "Lion"), whole, 0)


def test_a_large_weight_is_updated_without_a_copy_of_it(make, monkeypatch):
    """Its gradient takes no memory, the weight and Adam's state 6 bytes an entry, and a copy 2."""
    before, prepare = active(), stage.RoundStochastically.prepare

    def after_the_norm(*arguments):
        mx.synchronize()
        mx.reset_peak_memory()
        return prepare(*arguments)

    monkeypatch.setattr(stage.RoundStochastically, "prepare", after_the_norm)
    model = scalar_model(w=mx.ones((4096, 1024), mx.bfloat16))
    step = make(model, lambda m: m.w.sum(), optim.AdamW(1e-4))
    assert not any(step().skipped for _ in range(2))
    assert 6 < (mx.get_peak_memory() - before) / model.w.size < 8


class Adapted(nn.Module):
    """A float32 adapter below a frozen float16 layer."""

    def __init__(self):
        super().__init__()
        self.adapter, self.base = mx.ones(4), mx.ones(4, mx.float16)
        self.freeze(keys="base")

    def __call__(self, x):
        return ((self.adapter.astype(mx.float16) * self.base) * x).sum()


@pytest.mark.parametrize("options", [{}, {"update_in_backward": True}, {"master_weights": True}])
@pytest.mark.parametrize("gradient", [2.0**-30, 1.0, 2.0**12])
def test_no_step_through_frozen_float16_is_lost(make, gradient, options):
    model = Adapted()
    step = make(model, Adapted.__call__, optim.SGD(0.125 / gradient), **options)
    assert not any(step(mx.array(gradient)).skipped for _ in range(4))
    assert model.adapter.tolist() == [0.5] * 4


def test_a_batch_that_overflows_is_tried_with_the_same_draws_and_buffers(make):
    def train(dtype):
        mx.random.seed(0)
        model = nn.Sequential(nn.BatchNorm(4), nn.Dropout(0.5), nn.Linear(4, 1))
        model.layers[2].set_dtype(dtype)
        make(model, lambda m, x: 100 * m(x).sum(), optim.SGD(1e-3))(mx.random.normal((6, 4)))
        return model.layers[0].parameters(), mx.random.uniform()

    assert_close(train(mx.float16), train(mx.float32), 2e-3)


def test_a_gradient_that_no_scale_makes_finite_is_skipped_and_keeps_the_scale():
    model = scalar_model(w=mx.ones(1, mx.float16))
    step = make_train_step(model, lambda m, a, b: (a * (m.w - b).sqrt()).sum(), optim.SGD(0.0))
    assert all(step(mx.array(1.0), mx.array(1.0)).skipped for _ in range(5))
    assert step(mx.array(2.0**-35), mx.array(0.0)).grad_norm == 2.0**-36
