"""The 8-bit optimizers under make_train_step."""

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest
from mlx.utils import tree_flatten, tree_map
from ranks import on_ranks
from support import (
    SCHEDULE,
    TokenModel,
    assert_close,
    scalar_model,
    token_batch,
    token_loss,
    update_by_hand,
)

from mlx_nn_utils import make_train_step
from mlx_nn_utils.optimizers import Adam8bit, AdamW8bit
from mlx_nn_utils.state import tracker
from mlx_nn_utils.training.update.state import stays_finite

OPTIONS = [{}, {"update_in_backward": True}, {"master_weights": True}]


def build(make=make_train_step, dtype=mx.bfloat16, kind=AdamW8bit, **options):
    mx.random.seed(0)
    model, optimizer = TokenModel(), kind(SCHEDULE)
    model.set_dtype(dtype)
    return model, optimizer, make(model, token_loss, optimizer, **options)


def train(step, seeds):
    assert not any(step(*token_batch(seed)).skipped for seed in seeds)


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_step_is_the_stock_loop(make, options):
    model, _, step = build(make, mx.float32, **options)
    twin, optimizer, _ = build(make, mx.float32)
    train(step, range(4))
    for seed in range(4):
        update_by_hand(twin, token_loss, optimizer, *token_batch(seed))
    assert_close(model.parameters(), twin.parameters(), 1e-3)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_16_bit_weights_get_the_bits_of_the_carry(make, dtype):
    model, twin = (scalar_model(w=mx.linspace(1, 2, 100).astype(dtype)) for _ in "ab")
    step = make(model, lambda m, x: (m.w * x).sum(), AdamW8bit(1e-3), max_grad_norm=1.0)
    optimizer = AdamW8bit(1e-3)
    for _ in range(9):
        x = mx.random.uniform(1, 2, (100,)).astype(dtype)
        factor = mx.array(1 / float(step(x).grad_norm))
        optimizer.update(twin, {"w": (x * factor).astype(dtype)})
    assert_close(model.w, twin.w, 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)
def test_small_updates_add_up(make, options, dtype):
    model = scalar_model(w=mx.ones(100, dtype))
    optimizer = Adam8bit(mx.finfo(dtype).eps / 8, bias_correction=True)
    step = make(model, lambda model, x: -(model.w * x).mean(), optimizer, **options)
    for _ in range(16):
        step(mx.ones((1, 100)))
    assert_close(model.w, mx.full(100, 1 + 2 * mx.finfo(dtype).eps, dtype), 0)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_save_resumes_to_the_same_bits(make, options, tmp_path):
    (model, optimizer, step), (twin, its_optimizer, resumed) = (
        build(make, **options) for _ in "ab"
    )
    train(step, range(3))
    step.save(tmp_path)
    resumed.load(tmp_path)
    train(step, range(3, 5))
    train(resumed, range(3, 5))
    assert_close([twin.parameters(), its_optimizer.state], [model.parameters(), optimizer.state], 0)


@pytest.mark.parametrize("kinds", [(AdamW8bit, optim.AdamW), (optim.AdamW, AdamW8bit)])
def test_a_save_of_the_other_kind_is_refused(kinds, tmp_path):
    saver, loader = (build(kind=kind, compile=False)[2] for kind in kinds)
    train(saver, [0])
    saver.save(tmp_path)
    with pytest.raises(ValueError, match="AdamW8bit"):
        loader.load(tmp_path)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_weight_that_the_user_overwrites_stays_so(make, options):
    model, optimizer, step = build(make, kind=lambda _: AdamW8bit(0.01), **options)
    train(step, range(2))
    new = tree_map(lambda w: mx.random.normal(w.shape).round().astype(w.dtype), model.parameters())
    model.update(tree_map(mx.array, new))
    optimizer.learning_rate = 0.0
    train(step, [2])
    assert_close(model.parameters(), new, 0)


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_step_that_is_not_finite_changes_nothing(make, options):
    model, optimizer = scalar_model(w=mx.ones(100, mx.bfloat16)), AdamW8bit(0.1)
    step = make(model, lambda model, x: (model.w * x).sum(), optimizer, **options)
    step(mx.ones((1, 100)))
    before = tree_map(mx.array, [model.w, optimizer.state["w"]])
    assert step(mx.full((1, 100), float("nan"))).skipped
    optimizer.learning_rate = float("inf")
    with pytest.raises(ValueError, match="learning rate"):
        step(mx.ones((1, 100)))
    assert_close([model.w, optimizer.state["w"]], before, 0)


def test_only_settings_that_must_stay_finite_are_spared_the_dry_run():
    class Changed(AdamW8bit):
        pass

    assert stays_finite(optim.MultiOptimizer([AdamW8bit(0.1), Adam8bit(0.1)], [lambda *_: True]))
    risky = [Changed(0.1), AdamW8bit(0.1, eps=0), AdamW8bit(9.0), Adam8bit(0.1, betas=[0.9, 0.0])]
    assert not any(map(stays_finite, risky))


@pytest.mark.parametrize("betas", [[0.9, 0.999], [0.999, 0.999], [0.0, 1e-6], [0.7, 0.5]])
def test_those_stay_finite_on_the_wildest_gradients_of_finite_norm(betas):
    optimizer = AdamW8bit(0.99, betas, eps=1e-12, weight_decay=0.99, bias_correction=True)
    assert stays_finite(optimizer)
    weights = {"w": mx.ones(256, mx.bfloat16)}
    for _ in range(60):
        sizes = 10 ** mx.random.uniform(-45, 18, (256,)) * mx.random.randint(-1, 2, (256,))
        weights = optimizer.apply_gradients({"w": sizes}, weights)
        assert all(mx.isfinite(x).all() for _, x in tree_flatten([weights, optimizer.state]))


def sharded_beside_whole(group, folder):
    report = []
    for i, options in enumerate([*OPTIONS, {"compile": False}]):
        whole, sharded, resumed = (build(shard_state=s, **options) for s in (False, True, True))
        seeds = [10 * n + group.rank() for n in range(4)]
        train(whole[2], seeds)
        train(sharded[2], seeds[:2])
        sharded[2].save(folder / str(i))
        resumed[2].load(folder / str(i))
        train(sharded[2], seeds[2:])
        train(resumed[2], seeds[2:])
        sizes = [sum(x.nbytes for _, x in tree_flatten(run[1].state)) for run in (sharded, whole)]
        report.append(
            [sizes[0] / sizes[1], *(r[0].parameters() for r in (whole, sharded, resumed))]
        )
    return report


@pytest.mark.slow
def test_two_ranks_each_hold_half_and_resume_to_the_unsharded_bits(tmp_path):
    for report in on_ranks(2, sharded_beside_whole, tmp_path):
        for share, whole, sharded, resumed in report:
            assert 0.4 < share < 0.6
            assert_close([sharded, resumed], [whole, whole], 0)


def test_a_warm_step_does_not_search_for_the_8_bit_state_again(monkeypatch):
    step = make_train_step(nn.Linear(64, 2), lambda m, x: m(x).square().mean(), AdamW8bit(1e-3))
    searches, search = [], tracker.snapshot_of_call
    monkeypatch.setattr(tracker, "snapshot_of_call", lambda *x: searches.append(1) or search(*x))
    counts = [(step(mx.ones((4, 64))), len(searches))[1] for _ in range(5)]
    assert 0 < counts[2] == counts[4]
