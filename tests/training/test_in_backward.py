"""Updating in the backward pass gives the ordinary step's weights, and keeps its own promise."""

import math
import signal

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, Adam
from ranks import error_of, on_ranks
from support import (
    OPTIMIZERS,
    Tally,
    TokenModel,
    assert_close,
    frozen_copy,
    notices_a_lost_peer,
    token_batch,
    token_loss,
    update_by_hand,
)

from mlx_nn_utils import make_train_step, norms, policies
from mlx_nn_utils.commands.measuring import least_memory


@pytest.fixture(autouse=True)
def _many_parts(monkeypatch):
    monkeypatch.setattr(norms, "_LEAST_PART", 1)


def build(optimizer, loss=token_loss, dropout=0.0, **options):
    mx.random.seed(0)
    model = TokenModel(dropout)
    options = {"update_in_backward": True, "compile": False, **options}
    return model, make_train_step(model, loss, optimizer, **options)


@pytest.mark.parametrize(
    ("name", "compiled"), [*((name, False) for name in OPTIMIZERS), ("Adam", True)]
)
def test_each_optimizer_ends_on_the_weights_of_stock_mlx(name, compiled):
    ours, theirs = OPTIMIZERS[name](), OPTIMIZERS[name]()
    model, step = build(ours, compile=compiled, remat_policy=policies.nothing_saveable)
    plain = build(theirs)[0]
    for i in range(4):
        expected = update_by_hand(plain, token_loss, theirs, *token_batch(i))
        assert_close(tuple(step(*token_batch(i))), expected, 1e-4)
    assert_close([model.parameters(), ours.state], [plain.parameters(), theirs.state], 1e-3)


@pytest.mark.parametrize("half", [False, True])
def test_ties_dropout_unfreezing_and_resuming(half, tmp_path):
    def run(in_backward):
        def start():
            model, step = build(
                Adam(0.01), dropout=0.2, update_in_backward=in_backward, master_weights=half
            )
            model.set_dtype(mx.bfloat16 if half else mx.float32)
            model.blocks[1].mlp.layers[0].weight = model.blocks[0].mlp.layers[0].weight
            return model, step

        model, step = start()
        model.blocks[0].norm.freeze()
        step(*token_batch(0))
        model.unfreeze()
        step(*token_batch(1))
        if in_backward:
            step.save(tmp_path)
            model, step = start()
            step.load(tmp_path)
        step(*token_batch(2))
        assert model.blocks[1].mlp.layers[0].weight is model.blocks[0].mlp.layers[0].weight
        return model.parameters()

    assert_close(run(True), run(False), 0)


class Tower(nn.Module):
    """Its attributes stand in another order than that of its calls."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(256, 1)
        self.blocks = [nn.Sequential(nn.Linear(256, 256), nn.Tanh()) for _ in range(32)]
        self.stem = nn.Linear(4, 256)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).square().mean()


@pytest.mark.parametrize("policy", [None, policies.nothing_saveable])
def test_it_needs_a_fraction_of_the_ordinary_peak(make, policy):
    def peak(**options):
        step = make(Tower(), Tower.__call__, Adam(1e-4), remat_policy=policy, **options)
        step(mx.ones((2, 4)))
        return least_memory(lambda: step(mx.ones((2, 4))).loss)

    assert peak(update_in_backward=True) < 0.4 * peak()


def with_term(model, tokens, mask, term):
    return token_loss(model, tokens, mask)[0] + term(model), mask.sum()


def test_a_loss_that_is_not_finite_or_has_no_weight_skips_everything():
    optimizer = Adam(0.1)
    model, step = build(optimizer, with_term)
    tokens, mask = token_batch(0)
    step(tokens, mask, lambda _: 0)
    before = frozen_copy(model.parameters(), optimizer.state)
    assert step(tokens, mask, lambda _: math.inf).skipped
    assert step(tokens, mask & False, lambda _: 0).skipped
    assert_close((model.parameters(), optimizer.state), before, 0)


def test_weights_whose_gradient_is_not_finite_stay_as_they_were():
    optimizer = Adam(0.1)
    model, step = build(optimizer, with_term)
    before = frozen_copy(model.parameters())[0]
    with pytest.warns(UserWarning, match="Some weights were left out"):
        result = step(*token_batch(0), lambda m: m.blocks[0].norm.bias.sqrt().sum())
    assert (result.skipped, float(result.grad_norm)) == (False, math.inf)
    assert_close(model.blocks[0].norm.parameters(), before["blocks"][0]["norm"], 0)
    assert not optimizer.state["blocks"][0]["norm"]["bias"]["m"].any()
    assert (model.blocks[1].norm.bias != 0).all()


def test_no_weight_becomes_not_finite():
    model, optimizer = nn.Linear(2, 1), Adam(0.1, eps=0)
    before = frozen_copy(model.parameters())
    step = make_train_step(
        model, lambda m, x: m(x).sum(), optimizer, update_in_backward=True, compile=False
    )
    with pytest.raises(ValueError, match="The update was not made, since it would make weight not"):
        step(mx.zeros((1, 2)))
    assert_close((model.parameters(),), before, 0)
    assert optimizer.step == 0


def fail_at(count, action, monkeypatch):
    calls, original = iter(range(1000)), norms.SquaredNorm.add

    def failing(*args):
        if next(calls) == count:
            action()
        return original(*args)

    monkeypatch.setattr(norms.SquaredNorm, "add", failing)


def test_an_interrupt_waits_for_the_end(monkeypatch):
    (model, step), (plain, ordinary) = build(SGD(0.1)), build(SGD(0.1), update_in_backward=False)
    ordinary(*token_batch(0))
    fail_at(2, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        step(*token_batch(0))
    signal.signal(signal.SIGINT, handler)
    assert_close(model.parameters(), plain.parameters(), 0)


def test_after_an_error_each_layer_is_old_or_new(monkeypatch):
    (model, step), (plain, ordinary) = build(SGD(0.1)), build(SGD(0.1), update_in_backward=False)
    old = frozen_copy(model.parameters())[0]
    ordinary(*token_batch(0))
    fail_at(3, lambda: 1 / 0, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        step(*token_batch(0))
    assert_close(model.blocks[1].mlp.parameters(), plain.blocks[1].mlp.parameters(), 0)
    assert_close(model.embed.parameters(), old["embed"], 0)


def uneven_batches(size):
    for i in range(4):
        tokens, mask = token_batch(i, rows=7)
        mask[::size] &= i != 1
        yield tokens, mask


def on_a_rank(group):
    norms._LEAST_PART = 1
    model, step = build(SGD(0.1, 0.9), remat_policy=policies.nothing_saveable)
    rows = slice(group.rank(), None, group.size())
    results = [tuple(step(t[rows], m[rows])) for t, m in uneven_batches(group.size())]
    return model.parameters(), results


@pytest.mark.slow
def test_ranks_end_on_the_weights_of_one_process():
    first, *others = on_ranks(3, on_a_rank)
    optimizer = SGD(0.1, 0.9)
    model = build(optimizer)[0]
    results = [update_by_hand(model, token_loss, optimizer, *b) for b in uneven_batches(3)]
    assert_close(first, [model.parameters(), results], 1e-4)
    for other in others:
        assert_close(other, first, 0)


def losing_a_peer(group):
    norms._LEAST_PART = 1
    model, step = build(SGD(0.1))
    before = frozen_copy(model.embed.weight)
    if group.rank():
        fail_at(2, lambda: signal.raise_signal(signal.SIGKILL), pytest.MonkeyPatch())
    error = error_of(step, *token_batch(0))
    mx.eval(model.parameters())
    return error, before, (model.embed.weight,)


@pytest.mark.slow
@notices_a_lost_peer
def test_a_lost_peer_leaves_weights_that_can_be_read():
    error, before, after = on_ranks(2, losing_a_peer, may_die=True)[0]
    assert error.startswith("RuntimeError")
    assert_close(after, before, 0)


@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 1e-3}, {"micro_batches": 2}, {"max_grad_norm": 1e-3, "micro_batches": 2}],
    ids=str,
)
def test_clipping_and_micro_batches_keep_the_saving(make, options):
    def peak(**more):
        step = make(Tower(), Tower.__call__, Adam(1e-4), **options, **more)
        step(mx.ones((2, 4)))
        return least_memory(lambda: step(mx.ones((2, 4))).loss)

    assert peak(update_in_backward=True) < 0.4 * peak()


def test_the_pass_for_the_norm_shares_the_forward_pass():
    tally = Tally()
    step = build(SGD(0.1), lambda *args: tally.tick() or token_loss(*args), max_grad_norm=1.0)[1]
    step(*token_batch(0))
    assert tally.read() == 1


def test_with_a_pass_for_the_norm_a_bad_gradient_skips_everything():
    model, step = build(Adam(0.1), with_term, max_grad_norm=1.0)
    before = frozen_copy(model.parameters())
    assert step(*token_batch(0), lambda m: m.blocks[0].norm.bias.sqrt().sum()).skipped
    assert_close((model.parameters(),), before, 0)


class Quantizing(SGD):
    """Keeps integers, a nested dict and a count for each weight, and a sum over all of them."""

    def init_single(self, parameter, state):
        state["signs"] = mx.zeros(parameter.shape, mx.int8)
        state["more"] = {"last": [mx.zeros_like(parameter)], "count": 0}

    def apply_single(self, gradient, parameter, state):
        state["signs"] = (gradient != 0).astype(mx.int8)
        state["more"] = {"last": [gradient], "count": state["more"]["count"] + 1}
        self.state["total"] += gradient.sum()
        return parameter - self.learning_rate * gradient


def test_state_of_any_dtype_and_nesting_stays_with_its_weight():
    optimizer = Quantizing(0.1)
    optimizer.state["total"] = mx.array(0.0)
    step = build(optimizer, with_term)[1]
    with pytest.warns(UserWarning, match="Some weights were left out"):
        step(*token_batch(0), lambda m: m.blocks[0].norm.bias.sqrt().sum())
    left_out, updated = (optimizer.state["blocks"][i]["norm"]["bias"] for i in range(2))
    more = {"last": [mx.zeros(8)], "count": 0}
    assert_close(left_out, {"signs": mx.zeros(8, mx.int8), "more": more}, 0)
    assert (updated["signs"].all(), updated["more"]["count"]) == (True, 1)
    assert mx.isfinite(optimizer.state["total"])
