import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from support import (
    OPTIMIZERS,
    Block,
    Tally,
    TokenModel,
    assert_close,
    assert_unchanged_by,
    counted_block,
    frozen_copy,
    scalar_model,
    token_batch,
    token_loss,
    update_by_hand,
)

import mlx_nn_utils
from mlx_nn_utils import make_train_step, policies
from mlx_nn_utils.commands.measuring import least_memory


def by_hand(model, loss_fn, optimizer, max_grad_norm=float("inf"), **_):
    def step(*batch):
        optimizer.init(model.trainable_parameters())
        return update_by_hand(model, loss_fn, optimizer, *batch, limit=max_grad_norm)

    return step


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.fused] * (n == "AdamW")) for n in OPTIMIZERS]
)
def test_every_optimizer_and_a_resumed_run(name, tmp_path):

    def scenario(make):
        model, optimizer = TokenModel(), OPTIMIZERS[name]()
        step = make(model, token_loss, optimizer, max_grad_norm=0.5)
        results = [tuple(step(*token_batch(i))) for i in range(3)]
        if make is make_train_step:
            model.save_weights(str(tmp_path / "model.safetensors"))
            mx.save_safetensors(tmp_path / "state", dict(tree_flatten(optimizer.state)))
            model.load_weights(str(tmp_path / "model.safetensors"))
            optimizer = OPTIMIZERS[name]()
            optimizer.state = tree_unflatten(mx.load(str(tmp_path / "state.safetensors")))
            step = make(model, token_loss, optimizer, max_grad_norm=0.5)
        return results, [tuple(step(*token_batch(i))) for i in range(3, 5)], model.parameters()

    assert_unchanged_by(make_train_step, scenario, 1e-3, plain=by_hand)


def restore_optimizer(model, optimizer):
    optimizer.state = tree_map(mx.zeros_like, optimizer.state)
    optimizer.learning_rate = 0.1


CHANGES = {
    "eval": lambda model, _: model.eval(),
    "freeze": lambda model, _: model.blocks[0].freeze(),
    "unfreeze": lambda model, _: model.unfreeze(),
    "dropout rate": lambda model, _: setattr(model.blocks[0].mlp.layers[2], "_p_1", 0.5),
    "new block": lambda model, _: model.blocks.append(Block()),
    "new weights": lambda model, _: model.apply(lambda w: w / 2),
    "learning rate": lambda _, optimizer: setattr(optimizer, "learning_rate", 0.5),
    "momentum": lambda _, optimizer: setattr(optimizer, "momentum", 0.1),
    "optimizer state": restore_optimizer,
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_steps_are_honoured(make, change):
    def scenario(make):
        model, optimizer = TokenModel(dropout=0.2), optim.SGD(0.1, momentum=0.9)
        model.embed.freeze()
        step = make(model, token_loss, optimizer, remat_policy=policies.nothing_saveable)
        results = [tuple(step(*token_batch(i))) for i in range(2)]
        CHANGES[change](model, optimizer)
        results += [tuple(step(*token_batch(i))) for i in range(2)]
        return results, model.parameters(), optimizer.state

    assert_unchanged_by(make, scenario, 1e-4, plain=by_hand)


@pytest.mark.parametrize("pieces", [2, 4, 6, 50])
def test_any_split_gives_the_update_of_the_whole_batch(make, pieces):
    def scenario(make):
        model, (tokens, mask) = TokenModel(), token_batch(0)
        mask[:3] = False
        step = make(model, token_loss, optim.SGD(1.0), micro_batches=pieces, max_grad_norm=0.5)
        return tuple(step(tokens, mask)), model.parameters()

    assert_unchanged_by(make, scenario, plain=by_hand)


def test_without_a_weight_pieces_count_by_rows(make):
    model = scalar_model(w=mx.array(0.0))
    step = make(model, lambda m, b, k: (m.w * b["x"] * k).mean(), optim.SGD(1.0), micro_batches=2)
    result = step({"x": np.array([1.0, 2.0, 6.0], np.float32)}, 2)
    assert (model.w.item(), result.weight.item(), result.metrics) == (-6, 3, {})


def test_bfloat16_is_accumulated_and_measured_in_float32():
    model = scalar_model(w=mx.zeros(1024, mx.bfloat16))
    step = make_train_step(
        model, lambda m, x: m.w.sum() * x.mean(), optim.SGD(1.0), micro_batches=1024
    )
    assert step(mx.ones(1024, mx.bfloat16)).grad_norm.item() == 32
    assert_close(model.w, mx.full(1024, -1, mx.bfloat16), 0)


def test_the_norm_of_a_large_matrix_is_accurate():
    model = scalar_model(w=mx.zeros((4096, 2048)))
    step = make_train_step(model, lambda m: 0.1 * m.w.sum(), optim.SGD(1.0), compile=False)
    assert step().grad_norm.item() == pytest.approx(0.1 * model.w.size**0.5, rel=1e-3)


def test_tied_weights_stay_tied_also_through_load_weights(make):
    shared = mx.array(2.0)
    model = scalar_model(a=shared, b=shared, equal=mx.array(2.0))
    step = make(model, lambda m: m.a + 3 * m.b, optim.SGD(0.1))
    assert step().grad_norm.item() == 4
    assert model.a is model.b
    assert_close(model.parameters(), {"a": 1.6, "b": 1.6, "equal": 2.0})
    model.load_weights([(name, mx.array(1.0)) for name in ("a", "b", "equal")])
    step()
    assert_close(model.parameters(), {"a": 0.6, "b": 0.6, "equal": 1.0})


def test_batch_statistics_update_once_and_refuse_micro_batches(make):
    model, x = Block(batch_norm=True), mx.full((4, 8), 2.0)
    arguments = model, lambda m, x: m(x).mean(), optim.SGD(0.1)
    make(*arguments)(x)
    with pytest.raises(ValueError, match=r"BatchNorm norm .*micro_batches=1"):
        make(*arguments, micro_batches=2)(x)
    assert_close(model.norm.running_mean, mx.full(8, 0.2))


class Failing(optim.Adam):
    fail = False

    def apply_single(self, gradient, parameter, state):
        updated = super().apply_single(gradient, parameter, state)
        if self.fail and parameter.ndim == 2:
            raise KeyError("optimizer")
        return updated


@pytest.mark.parametrize("mishap", ["NaN", "no weight", "loss", "interrupt", "optimizer"])
def test_nothing_is_lost(make, mishap):
    def loss(model, x, mishap):
        value = model(x).square().mean()
        if mishap in ("loss", "interrupt"):
            raise (KeyError if mishap == "loss" else KeyboardInterrupt)(mishap)
        return value, int(mishap != "no weight")

    model, optimizer, x = Block(batch_norm=True), Failing(0.1), mx.random.normal((4, 8))
    step = make(model, loss, optimizer)
    step(x, None)
    before = frozen_copy(model.parameters(), optimizer.state)
    optimizer.fail = mishap == "optimizer"
    if mishap in ("NaN", "no weight"):
        assert step(x * float("nan") if mishap == "NaN" else x, mishap).skipped
    else:
        with pytest.raises((KeyError, KeyboardInterrupt), match=mishap):
            step(x, mishap)
    assert_close([model.parameters(), optimizer.state], before, 0)
    optimizer.fail = False
    assert (step(x, None).skipped, optimizer.step.item()) == (False, 2)


def test_a_frozen_model_stays_as_it_is(make):
    model = TokenModel().freeze()
    before = frozen_copy(model.parameters())
    assert make(model, token_loss, optim.Adam(0.1))(*token_batch(0)).grad_norm.item() == 0
    assert_close([model.parameters()], before, 0)


def test_remat_policy_recomputes_blocks_in_one_trace_and_leaves_the_model_alone():
    tally = Tally()
    counted = counted_block(tally)
    model = TokenModel()
    model.blocks = [counted(), counted()]
    model.blocks[1].extra = nn.Linear(1, 1)
    policy = policies.save_only_these_names("extra")
    step = make_train_step(model, token_loss, optim.Adam(0.1), remat_policy=policy)
    for i in range(3):
        step(*token_batch(i))
    assert (tally.read(), type(model.blocks[0])) == (4, counted)


def test_remat_policy_says_when_it_cannot_apply():
    with pytest.warns(UserWarning, match="no repeated blocks"):
        make_train_step(Block(), token_loss, optim.SGD(1), remat_policy=policies.dots_saveable)
    policy = policies.save_only_these_names("mpl")
    with pytest.raises(ValueError, match="Near matches"):
        make_train_step(TokenModel(), token_loss, optim.SGD(1), remat_policy=policy)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda m, x: m(x), r"scalar mean loss.*shape \(2, 8\)"),
        (lambda m, x: (m(x).sum(), m(x)), "one number as the weight"),
        (lambda m, x: (m(x).sum(), {"a": 1}), "one number as the weight"),
        (lambda m, x: (m(x).sum(), -1), "the weight -1.0"),
        (lambda m, x: (m(x).sum(), 1, {"a": "text"}), "A metric is str"),
        (lambda m, x: (m(x).sum(), 1, {}, 0), "gave 4 values"),
        (lambda m, x: m(x).sum() * x.sum().item(), "compile=False"),
    ],
)
def test_bad_losses(loss, message):
    model = Block()
    before = frozen_copy(model.parameters())
    with pytest.raises((ValueError, TypeError), match=message):
        make_train_step(model, loss, optim.SGD(1.0))(mx.ones((2, 8)))
    assert_close([model.parameters()], before, 0)


@pytest.mark.parametrize(
    "options",
    [{"micro_batches": 0}, {"max_grad_norm": -1}, {"averager": True}, {"optimizer": optim.SGD}],
)
def test_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        make_train_step(Block(), token_loss, **{"optimizer": optim.SGD(1.0), **options})


@pytest.mark.fused
@pytest.mark.parametrize("in_backward", [False, True])
def test_a_compiled_update_writes_over_the_old_values(in_backward):
    model = scalar_model(w=mx.ones((1024, 1024)))
    loss, options = lambda m: m.w.square().sum(), {"update_in_backward": in_backward}
    step = make_train_step(model, loss, optim.Adam(1e-3), **options)
    step()
    assert least_memory(step) < 3 * 4  # The gradient and its squares, but no new weight or state.


@pytest.mark.parametrize("optimizer", [optim.SGD, optim.Adam])
def test_what_is_off_is_not_on_the_way_of_a_warm_step(optimizer):
    step = make_train_step(nn.Linear(2, 1), lambda m, x: m(x).square().mean(), optimizer(0.1))
    package, x, files = Path(mlx_nn_utils.__file__).parent, mx.ones((4, 2)), set()
    for _ in range(3):
        step(x)
    sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
    try:
        step(x)
    finally:
        sys.setprofile(None)
    ours = {file.relative_to(package) for file in files if file.is_relative_to(package)}
    assert Path("training/step.py") in ours
    assert not {file.parts[0] for file in ours} & {"distributed", "offloading", "planning"}
    assert len(ours) <= 20, sorted(ours)
