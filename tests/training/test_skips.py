"""A bad batch is skipped. A run that cannot train raises, and leaves its state whole."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, Adam
from mlx.utils import tree_map
from ranks import error_of, on_ranks
from support import assert_close, frozen_copy, scalar_model

from mlx_nn_utils import make_train_step, norms
from mlx_nn_utils.training.update import loop


@pytest.fixture(params=[True, False], ids=["side by side", "dry run"])
def _room(request, monkeypatch):
    monkeypatch.setattr(loop, "_has_room", lambda _: request.param)


def masked_step(dtype=mx.float32):
    def loss(model, x):
        return (model.w * x).mean(), (x > 0).sum(), {}

    model = scalar_model(w=mx.ones(2, dtype))
    step = make_train_step(model, loss, SGD(0.5), compile=False)
    return model, lambda x: step(mx.full(2, x))


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16], ids=str)
@pytest.mark.parametrize(("x", "reason"), [(0.0, "the weight.* was 0"), (mx.inf, "not finite")])
def test_a_run_that_only_skips_raises(x, reason, dtype):
    model, step = masked_step(dtype)
    assert all(step(x).skipped for _ in range(9))
    with pytest.raises(ValueError, match=f"10 steps in a row were skipped: .*{reason}"):
        step(x)
    assert (step(1.0).skipped, model.w.tolist()) == (False, [0.75, 0.75])


@pytest.mark.parametrize(("x", "most"), [(0.0, 99), (mx.inf, 9)])
def test_skips_between_good_steps_stay_skips(x, most):
    step = masked_step()[1]
    for _ in range(2):
        step(1.0)
        assert all(step(x).skipped for _ in range(most))
    with pytest.raises(ValueError, match=f"{most + 1} steps in a row"):
        step(x)


def test_weights_that_are_always_left_out_raise(monkeypatch):
    def loss(model):
        return model.a.w.sqrt().sum() + model.b.w.sum()

    monkeypatch.setattr(norms, "_LEAST_PART", 1)
    model = scalar_model(a=scalar_model(w=mx.zeros(2)), b=scalar_model(w=mx.zeros(2)))
    step = make_train_step(model, loss, SGD(0.5), update_in_backward=True, compile=False)
    with pytest.warns(UserWarning, match="left out of one update"):
        assert not any(step().skipped for _ in range(9))
    with pytest.raises(ValueError, match="10 steps in a row left some weights out"):
        step()
    assert (model.a.w.tolist(), model.b.w.tolist()) == ([0, 0], [-5, -5])


def skipping_on_one_rank(group):
    model, step = masked_step()
    skips = [step(mx.inf if group.rank() else 1.0).skipped for _ in range(9)]
    return skips, error_of(step, mx.inf if group.rank() else 1.0), step(1.0).skipped, model.w


@pytest.mark.slow
def test_ranks_raise_together_and_can_go_on():
    first, second = on_ranks(2, skipping_on_one_rank)
    assert "10 steps in a row" in first[1]
    assert (first[0], first[2]) == ([True] * 9, False)
    assert_close(first, second, 0)


@pytest.mark.usefixtures("_room")
@pytest.mark.parametrize(
    ("dtype", "rate", "cause"),
    [
        (mx.float16, 1e5, "make weight not finite.*65504"),
        (mx.bfloat16, mx.inf, "make weight not finite.*learning rate"),
        (mx.float32, mx.inf, "make weight not finite.*learning rate"),
    ],
)
def test_an_update_that_is_not_finite_is_refused(make, dtype, rate, cause):
    model, optimizer = nn.Embedding(4, 2), Adam(rate)
    model.set_dtype(dtype)
    before = tree_map(mx.array, model.parameters())
    with pytest.raises(ValueError, match=cause):
        make(model, lambda m, rows: m(rows).sum(), optimizer)(mx.array([1]))
    assert_close(model.parameters(), before, 0)
    assert optimizer.step.item() == 0


def poisoned(optimizer):
    optimizer.state = tree_map(lambda x: x * mx.nan if x.ndim else x, optimizer.state)


@pytest.mark.usefixtures("_room")
@pytest.mark.parametrize(
    "change",
    [
        lambda optimizer: setattr(optimizer, "learning_rate", float("nan")),
        lambda optimizer: setattr(optimizer, "eps", 0),
        lambda optimizer: setattr(optimizer, "betas", [0.9, -5]),
        poisoned,
    ],
)
def test_an_optimizer_that_goes_bad_after_good_steps_is_caught(make, change):
    model, optimizer = nn.Embedding(4, 2), Adam(0.1)
    step = make(model, lambda m, rows: m(rows).sum(), optimizer)
    assert not any(step(mx.array([1])).skipped for _ in range(3))
    before = frozen_copy(model.parameters())
    change(optimizer)
    with pytest.raises(ValueError, match="weight not finite"):
        step(mx.array([2]))
    assert_close([model.parameters()], before, 0)


@pytest.mark.usefixtures("_room")
def test_optimizer_state_that_overflows_is_refused(make):
    model, optimizer = scalar_model(w=mx.zeros(2)), Adam(0.1)
    optimizer.betas = [0.9, -1e3]
    with pytest.raises(ValueError, match=r"the optimizer's w\.v not finite"):
        make(model, lambda m: 1e19 * m.w.sum(), optimizer)()
