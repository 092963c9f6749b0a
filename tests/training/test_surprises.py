"""Scripts as people write them: the step is right, or says what is wrong."""

import dataclasses
from contextlib import contextmanager

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_map
from support import (
    Block,
    Tally,
    TokenModel,
    assert_close,
    assert_unchanged_by,
    counted_block,
    scalar_model,
    token_batch,
    token_loss,
)

from mlx_nn_utils import checkpoint_inplace, make_train_step, policies
from mlx_nn_utils.commands.measuring import measure
from mlx_nn_utils.training.update import loop


@contextmanager
def warns_once(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        yield
    assert len(caught) == 1, [str(warning.message) for warning in caught]


pytestmark = pytest.mark.filterwarnings("error")


def copies():
    model = scalar_model(a=scalar_model(w=mx.array(1.0)), b=scalar_model(w=mx.array(0.0)))
    model.b.update(model.a.parameters())
    return model


def two_uses(model):
    return model.a.w + 3 * model.b.w


def test_a_frozen_copy_never_moves(make):
    model = copies()
    model.b.freeze()
    step = make(model, two_uses, optim.SGD(0.1))
    assert [step().grad_norm.item() for _ in range(2)] == [1, 1]
    assert_close([model.a.w, model.b.w], [0.8, 1.0])


@pytest.mark.parametrize(("tied", "expected"), [(True, [0.2, 0.2]), (False, [0.8, 0.4])])
def test_trainable_copies_are_tied_or_not_as_told(make, tied, expected):
    model = copies()
    step = make(model, two_uses, optim.SGD(0.1), tied=tied)
    step(), step()
    assert_close([model.a.w, model.b.w], expected)


def test_one_module_used_twice_stays_one(make):
    model = copies()
    model.b = model.a
    assert make(model, two_uses, optim.SGD(0.1), tied=False)().grad_norm.item() == 4
    assert_close(model.a.w, 0.6)


def weighted_by(make, weight, *metrics, **options):
    def loss(model, x):
        return (model.w * x.mean(), weight(x), *metrics)

    return make(scalar_model(w=mx.array(0.0)), loss, optim.SGD(1.0), **options)


@pytest.mark.parametrize(
    ("weight", "metrics"),
    [(lambda x: x.sum(), ()), (lambda x: x.sum() / 8, ()), (lambda x: x.sum() / 8, ({},))],
)
def test_fractional_weights_work_in_silence(make, weight, metrics):
    result = weighted_by(make, weight, *metrics, micro_batches=2)(mx.array([0.5, 0.5, 1, 1.5]))
    assert_close(result.grad_norm, (1 * 0.5 + 2.5 * 1.25) / 3.5)


@pytest.mark.parametrize(
    "extra",
    [
        [1.0, 2.0, 3.0, 4.0, 5.0],
        ["1", "2", "3", "4", "5"],
        np.array(["1", "2", "3", "4", "5"]),
        [mx.array(float(i)) for i in range(1, 6)],
    ],
)
def test_a_list_with_an_entry_a_row_is_split(make, extra):
    def loss(model, x, *, more):
        scales = mx.stack(
            [s if isinstance(s, mx.array) else mx.array(float(s)) for s in more["row"]]
        )
        return (model.w * x * scales).mean() * len(more["whole"])

    step = make(scalar_model(w=mx.array(0.0)), loss, optim.SGD(1.0), micro_batches=2)
    result = step(x=mx.arange(5.0), more={"row": extra, "whole": [0, 0]})
    assert_close([result.grad_norm, result.weight], [2 * 40 / 5, 5.0])


def test_a_ragged_list_of_arrays_beside_an_array_is_split_by_entry(make):
    def loss(model, x, rows):
        return model.w * (x * mx.stack([row["values"].sum() for row in rows])).mean()

    step = make(scalar_model(w=mx.array(0.0)), loss, optim.SGD(1.0), micro_batches=2)
    assert_close(
        step(mx.arange(3.0), [{"values": mx.ones(n)} for n in (1, 2, 4)]).grad_norm, 10 / 3
    )


@pytest.mark.parametrize("pieces", [1, 2])
def test_a_batch_of_lists_alone_counts_by_rows(make, pieces):
    def loss(model, texts):
        return model.w * sum(map(len, texts)) / len(texts)

    step = make(scalar_model(w=mx.array(0.0)), loss, optim.SGD(1.0), micro_batches=pieces)
    assert_close(step(["a", "bb", "cccccc"])[1:3], (3.0, 3.0))


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ((1.0, 2.0), "1 is a tuple of 2 entries. Make it a list"),
        (dataclasses.make_dataclass("Pair", ["y"])(mx.ones(2)), "1 is a Pair that holds an array"),
    ],
)
def test_what_may_have_rows_but_cannot_be_split_is_refused(extra, message):
    step = make_train_step(Block(), lambda m, x, _: m(x).sum(), optim.SGD(1.0), micro_batches=2)
    with pytest.raises((ValueError, TypeError), match=message):
        step(mx.ones((2, 8)), extra)


@pytest.fixture(params=[True, False], ids=["room", "no room"])
def _room(request, monkeypatch):
    monkeypatch.setattr(loop, "_has_room", lambda _: request.param)


@pytest.mark.usefixtures("_room")
def test_a_weight_that_was_infinite_already_stops_nothing(make):
    model = scalar_model(w=mx.array([-mx.inf, 0.0]), big=mx.full((2, 2), 3e38))
    assert not make(model, lambda m: mx.exp(m.w).sum(), optim.SGD(0.5))().skipped
    assert model.w.tolist() == [-mx.inf, -0.5]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_rehearsed_update_gives_the_same_weights(compiled, monkeypatch):
    class Noisy(optim.Adam):
        def apply_single(self, gradient, parameter, state):
            return super().apply_single(gradient + mx.random.normal(()), parameter, state)

    def scenario(room):
        monkeypatch.setattr(loop, "_has_room", lambda _: room)
        model, optimizer = scalar_model(w=mx.ones(3)), Noisy(0.1)
        step = make_train_step(model, lambda m: m.w.square().sum(), optimizer, compile=compiled)
        return [step().loss for _ in range(3)], model.w, optimizer.state

    assert_unchanged_by(False, scenario, 0, plain=True)


@pytest.mark.parametrize("eps", [1e-8, 1e-20], ids=["unchecked", "rehearsed"])
def test_a_large_update_does_not_hold_the_state_twice(make, eps):
    model = scalar_model(ws=[mx.ones((512, 512)) for _ in range(64)])
    step = make(model, lambda m: sum(w.square().sum() for w in m.ws), optim.Adam(0.1, eps=eps))
    step()
    assert measure(step).memory < 2 * 64  # With all old values held, it is 4 times the weights.


def test_twelve_lengths_take_twelve_traces():
    tally = Tally()
    step = weighted_by(make_train_step, lambda x: tally.tick())
    for length in [*range(1, 13)] * 3:
        step(mx.ones(length))
    assert tally.read() == 12


def test_traces_that_recur_are_warned_about_with_what_changed():
    class Schedule:
        epoch = 0

        def loss(self, model, x):
            return model.w * x.sum() * (self.epoch >= 0)

    schedule = Schedule()
    step = make_train_step(scalar_model(w=mx.array(0.0)), schedule.loss, optim.SGD(0.1))
    with warns_once(r"traced again and again.*Schedule.epoch went from \d+ to \d+"):
        for schedule.epoch in range(40):
            step(mx.ones(2))
    step = make_train_step(scalar_model(w=mx.array(0.0)), schedule.loss, optim.SGD(0.1))
    with warns_once(r"batch.* went from an array of shape \(\d+,\).*Pad batches"):
        for length in range(1, 70):
            step(mx.ones(length))


def recomputed_step(model, loss):
    return make_train_step(
        model, loss, optim.SGD(0.1), remat_policy=policies.nothing_saveable, compile=False
    )


def test_remat_policy_acts_on_towers_under_named_attributes():
    tally = Tally()
    counted = counted_block(tally)
    model = scalar_model(left=counted(), right=counted(), head=nn.Linear(8, 1))
    recomputed_step(model, lambda m, x: m.head(m.left(x) * m.right(x)).sum())(mx.ones((2, 8)))
    assert tally.read() == 4


def test_remat_policy_prefers_the_blocks_inside_named_towers():
    tally = Tally()
    counted = counted_block(tally)

    class Tower(nn.Sequential):
        def __call__(self, x):
            for _ in range(10):
                tally.tick()
            return super().__call__(x)

    model = scalar_model(left=Tower(counted(), counted()), right=Tower(counted(), counted()))
    recomputed_step(model, lambda m, x: (m.left(x) * m.right(x)).sum())(mx.ones((2, 8)))
    assert tally.read() == 2 * 10 + 2 * 4


def test_remat_policy_says_why_it_leaves_bare_layers_and_uncalled_blocks():
    with warns_once("Single layers such as Linear do not count"):
        step = recomputed_step(nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), token_loss)
    step = recomputed_step(TokenModel(), lambda m, x: sum(b.mlp(x).sum() for b in m.blocks))
    with warns_once("blocks in blocks: the loss calls none of them"):
        step(mx.ones((2, 8))), step(mx.ones((2, 8)))


def test_a_stock_stack_with_checkpoint_on_gets_the_plain_gradients(make):
    def scenario(checkpoint):
        model = nn.TransformerEncoder(2, 8, 2, dropout=0.1, checkpoint=checkpoint)
        x = mx.random.normal((2, 4, 8))
        make(model, lambda m, x: (m(x, None) * x).sum(), optim.SGD(1.0))(x)
        assert model.checkpoint is checkpoint
        return model.parameters()

    assert_unchanged_by(True, scenario, 1e-4, plain=False)


def test_a_batch_norm_outside_the_model_is_guarded_and_rolled_back(make):
    norm, model, x = checkpoint_inplace(nn.BatchNorm(2)), nn.Linear(2, 2), mx.ones((4, 2))

    def loss(model, x):
        return model(norm(x)).sum()

    with pytest.raises(ValueError, match="BatchNorm outside the model"):
        make(model, loss, optim.SGD(0.1), micro_batches=2)(x)
    step = make(model, loss, optim.SGD(0.1))
    assert (step(x).skipped, step(x * mx.nan).skipped) == (False, True)
    assert_close(norm.running_mean, mx.full(2, 0.1))


def test_a_skip_keeps_the_draws_and_the_users_own_counts(make):
    calls = []

    def loss(model, x):
        calls.append(mx.random.uniform())
        return model(x).sum()

    step = make(nn.Linear(1, 1), loss, optim.SGD(0.1))
    assert all(step(mx.full(1, mx.nan)).skipped for _ in range(2))
    assert len({draw.item() for draw in calls}) == 2


def test_named_arguments_reach_the_loss(make):
    def scenario(by_name):
        tokens, mask = token_batch(0)
        step = make(TokenModel(), token_loss, optim.SGD(0.1), micro_batches=2)
        return tuple(step(mask=mask, tokens=tokens) if by_name else step(tokens, mask))

    assert_unchanged_by(True, scenario, 0, plain=False)


def test_checking_the_split_leaves_no_trace_and_spares_a_noisy_loss(make):
    log, numbers = [], iter(range(9))

    def noisy(model, x):
        log.append(len(x))
        return (model(x) * mx.random.normal(x.shape)).mean()

    make(Block(), noisy, optim.SGD(0.1), micro_batches=2)(mx.ones((4, 8)))
    step = make(Block(), lambda m, x: next(numbers) * m(x).mean(), optim.SGD(0.1), micro_batches=2)
    step(mx.ones((3, 8)))
    assert (log, next(numbers)) == ([2, 2], 2)


@pytest.mark.parametrize("frozen", [True, False])
def test_an_ema_copy_draws_no_warning(frozen, tmp_path):
    model = scalar_model(net=TokenModel(), ema=TokenModel())
    if frozen:
        model.ema.freeze()
    step = recomputed_step(model, lambda m, *batch: token_loss(m.net, *batch))
    for i in range(3):
        assert not step(*token_batch(i)).skipped
        pair = model.ema.parameters(), model.net.parameters()
        model.ema.update(tree_map(lambda old, new: 0.9 * old + 0.1 * new, *pair))
    step.save(tmp_path)
    step.load(tmp_path)
