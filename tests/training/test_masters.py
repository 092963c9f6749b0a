"""16-bit weights with float32 master copies follow a float32 run."""

import math

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, Adam
from mlx.utils import tree_flatten, tree_map
from support import (
    OPTIMIZERS,
    TokenModel,
    assert_close,
    frozen_copy,
    scalar_model,
    token_batch,
    token_loss,
)

from mlx_nn_utils import make_train_step
from mlx_nn_utils.training.update import loop, loss_scale

halves = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)


def slope(dtype, rate=1e-4, **options):
    """Make a weight of 1, and a step whose argument is its gradient."""
    model = scalar_model(w=mx.ones(1, dtype))
    options = {"master_weights": True, "compile": False, **options}
    return model, make_train_step(model, lambda m, g: (m.w * g).sum(), SGD(rate), **options)


def repeat(step, count, gradient=1.0):
    return [step(mx.array([gradient])) for _ in range(count)]


@halves
@pytest.mark.parametrize("compiled", [True, False])
def test_small_updates_add_up(dtype, compiled):
    model, step = slope(dtype, compile=compiled)
    assert repeat(step, 300)[-1].grad_norm == 1
    assert_close(model.w, mx.array([0.97], dtype), 0)


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_works_in_float32(name, room, monkeypatch):
    monkeypatch.setattr(loop, "_has_room", lambda _: room)
    model, ours, theirs = nn.Linear(3, 4), OPTIMIZERS[name](), OPTIMIZERS[name]()
    model.set_dtype(mx.bfloat16)
    wide = tree_map(lambda x: x.astype(mx.float32), model.parameters())

    def loss(model, gradients):
        return sum((model[key] * g).sum() for key, g in gradients.items())

    step = make_train_step(model, loss, ours, master_weights=True, compile=False)
    for _ in range(5):
        gradients = tree_map(lambda x: mx.random.randint(-9, 9, x.shape) / 8, wide)
        step(gradients)
        wide = theirs.apply_gradients(gradients, wide)
    assert_close(model.parameters(), tree_map(lambda x: x.astype(mx.bfloat16), wide), 0)
    assert_close(ours.state, theirs.state, 0)


def test_bfloat16_follows_the_float32_curve():
    def curve(dtype, **options):
        mx.random.seed(0)
        model = TokenModel()
        model.set_dtype(mx.bfloat16)
        model.set_dtype(dtype)
        step = make_train_step(model, token_loss, Adam(1e-4), compile=False, **options)
        batch = token_batch(0)
        return mx.array([float(step(*batch).loss) for _ in range(150)])

    truth = curve(mx.float32)
    fall = truth[0] - truth[-1]
    assert abs(curve(mx.bfloat16, master_weights=True) - truth).max() < 0.1 * fall
    assert abs(curve(mx.bfloat16) - truth).max() < 0.1 * fall


@pytest.mark.parametrize("how", ["load", "write"])
def test_weights_that_the_user_sets_replace_the_copies(how, tmp_path):
    model, step = slope(mx.bfloat16)
    repeat(step, 15)
    if how == "load":  # The very value that the model has, while the copy is 0.9985.
        model.load_weights([("w", mx.ones(1, mx.bfloat16))])
    else:
        model.w[0] = 1
    assert repeat(step, 1, math.nan)[0].skipped
    step.save(tmp_path)
    resumed, other = slope(mx.bfloat16)
    other.load(tmp_path)
    for each, its_step in ((model, step), (resumed, other)):
        repeat(its_step, 15)
        assert each.w == 1
        assert repeat(its_step, 1, math.nan)[0].skipped
        repeat(its_step, 10)
        assert each.w < 1


def test_clipping_after_each_step_does_not_stop_training(tmp_path):
    model, step = slope(mx.bfloat16, rate=1e-3)
    for i in range(101):
        repeat(step, 1)
        model.w = mx.clip(model.w, -2, 2)
        if i % 2:
            step.save(tmp_path)
            model, step = slope(mx.bfloat16, rate=1e-3)
            step.load(tmp_path)
    assert model.w == mx.array(0.9, mx.bfloat16)


@pytest.mark.parametrize("master_weights", [True, False])
def test_a_cast_between_steps_holds(master_weights):
    model, _, step = tied_model(mx.float32, master_weights=master_weights)
    for dtype in (mx.float32, mx.bfloat16, mx.float32):
        model.set_dtype(dtype)
        assert not step(*token_batch(0)).skipped
        assert model.embed.weight.dtype == dtype


@pytest.mark.parametrize("master_weights", [True, False])
def test_float16_gradients_too_small_to_hold_still_train(master_weights):
    model, step = slope(mx.float16, rate=1e7, master_weights=master_weights)
    result = repeat(step, 1, 1e-8)[0]
    assert float(result.grad_norm) == pytest.approx(1e-8, rel=1e-2)
    assert model.w.item() == pytest.approx(0.9, rel=1e-3)


def test_the_scale_falls_on_overflow_but_not_for_a_bad_batch(recwarn):
    model, step = slope(mx.float16, max_grad_norm=500.0)
    repeat(step, 5, math.nan)
    assert repeat(step, 1, 1e-8)[0].grad_norm > 0
    assert {(float(x.grad_norm), x.skipped) for x in repeat(step, 8, 1000.0)} == {(1000, False)}
    assert model.w.item() == pytest.approx(0.6, rel=1e-3)
    assert repeat(step, 1, 1e-10)[0].grad_norm == 0
    assert not recwarn


def test_the_scale_grows_again(monkeypatch):
    monkeypatch.setattr(loss_scale, "_STEPS_TO_DOUBLE", 2)
    norms = [float(result.grad_norm) for result in repeat(slope(mx.float16)[1], 30, 1e-13)]
    assert (norms[0], norms[-1]) == (0, pytest.approx(1e-13, rel=1e-2))


def test_a_copy_beyond_the_range_of_float16_is_refused():
    model, step = slope(mx.float16, rate=1e5)
    with pytest.raises(ValueError, match=r"would make w not finite.*65504"):
        repeat(step, 1)
    repeat(step, 1, 1e-6)
    assert model.w.item() == pytest.approx(0.9, rel=1e-2)


def tied_model(dtype, **options):
    mx.random.seed(0)
    model, optimizer = TokenModel(0.1), Adam(1e-3)
    model.set_dtype(dtype)
    model.blocks[0].norm.set_dtype(mx.float32)
    model.blocks[1].mlp.layers[0].weight = model.blocks[0].mlp.layers[0].weight
    options = {"master_weights": True, "compile": False, "micro_batches": 2, **options}
    return model, optimizer, make_train_step(model, token_loss, optimizer, **options)


@halves
def test_a_resumed_run_ends_on_the_same_bits(dtype, tmp_path):
    model, optimizer, step = tied_model(dtype)
    dtypes = tree_map(lambda x: str(x.dtype), model.parameters())
    model.embed.freeze()
    for i in range(6):
        step(*token_batch(i))
        model.unfreeze()
    step.save(tmp_path)
    results = [tuple(step(*token_batch(i))) for i in range(3)]
    resumed, its_optimizer, its_step = tied_model(dtype)
    its_step.load(tmp_path)
    assert_close([tuple(its_step(*token_batch(i))) for i in range(3)], results, 0)
    assert_close(
        [resumed.parameters(), its_optimizer.state], [model.parameters(), optimizer.state], 0
    )
    assert tree_map(lambda x: str(x.dtype), model.parameters()) == dtypes
    assert all(x.dtype == mx.float32 for _, x in tree_flatten(optimizer.state) if x.ndim)


def test_a_save_with_copies_needs_the_option_and_one_without_does_not_mind_it(tmp_path):
    (_, _, step), (model, _, plain) = (
        tied_model(mx.bfloat16, master_weights=x) for x in (True, False)
    )
    step(*token_batch(0))
    step.save(tmp_path)
    before = frozen_copy(model.blocks[0].norm.parameters())
    with pytest.raises(ValueError, match="Pass master_weights=True"):
        plain.load(tmp_path)
    assert_close((model.blocks[0].norm.parameters(),), before, 0)
    plain(*token_batch(0))
    plain.save(tmp_path)
    step.load(tmp_path)
    assert not step(*token_batch(1)).skipped
