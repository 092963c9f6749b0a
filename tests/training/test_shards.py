"""Sharded optimizer state, and MLX's own fully sharded modules, on real ranks."""

import signal

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD, Adam
from mlx.utils import tree_flatten
from ranks import error_of, on_ranks
from support import (
    OPTIMIZERS,
    TokenModel,
    assert_close,
    frozen_copy,
    notices_a_lost_peer,
    scalar_model,
    token_batch,
    token_loss,
    update_by_hand,
)

from mlx_nn_utils import make_train_step
from mlx_nn_utils.training.update.shards import Shard

pytestmark = pytest.mark.slow


def build(name="Adam", dtype=mx.float32, **options):
    mx.random.seed(0)
    model, optimizer = TokenModel(), OPTIMIZERS[name]()
    model.set_dtype(dtype)
    model.blocks[1].norm.weight = model.blocks[0].norm.weight
    options = {"shard_state": True, "compile": False, "max_grad_norm": 0.5, **options}
    return model, optimizer, make_train_step(model, token_loss, optimizer, **options)


def state_bytes(optimizer):
    return sum(x.nbytes for _, x in tree_flatten(optimizer.state) if x.ndim)


def train(group, model, step, numbers):
    for i in numbers:
        model.unfreeze()
        (model.embed, model.blocks[1].mlp, nn.Module())[min(i, 2)].freeze()
        step(*token_batch(10 * i + group.rank()))
    return model.parameters()


def beside_unsharded(group, cases):
    report = {}
    for name, dtype, options in cases:
        for is_sharded in (True, False):
            model, optimizer, step = build(
                name, getattr(mx, dtype), shard_state=is_sharded, **options
            )
            weights = train(group, model, step, range(4))
            report.setdefault(f"{name} {dtype} {options}", []).append(
                (weights, state_bytes(optimizer))
            )
    return report


@pytest.mark.parametrize(
    ("size", "backend"),
    [(2, "ring"), (3, "mpi"), pytest.param(4, "ring", marks=pytest.mark.exhaustive)],
)
def test_the_weights_are_the_unsharded_ones(size, backend):
    cases = [(name, "float32", {}) for name in (OPTIMIZERS if size == 2 else ["Adam"])]
    cases += [
        ("Adam", dtype, {"master_weights": masters})
        for dtype in ("bfloat16", "float16")
        for masters in (True, False)
    ]
    cases += [("SGD", "float32", {"compile": True, "micro_batches": 2})] * (size == 2)
    reports = on_ranks(size, beside_unsharded, cases, backend=backend)
    for case, (_, (weights, whole)) in reports[0].items():
        shares = [report[case][0][1] for report in reports]
        assert sum(shares) == whole, case
        assert max(shares) <= 1.4 * whole / size, case  # Unfreezing moves no state.
        for report in reports:
            assert_close(report[case][0][0], weights, 0)


def one_step(group):
    mx.random.seed(0)
    widths = [4, 64, 16, 32, 32, 8, 64, 24, 40, 12, 48, 4]
    model, optimizer = nn.Sequential(*map(nn.Linear, widths, widths[1:])), Adam(0.1)
    make_train_step(model, mean_square, optimizer, shard_state=True, compile=False)(mx.ones((1, 4)))
    return state_bytes(optimizer)


@pytest.mark.parametrize("size", [2, 4])
def test_the_shares_are_even(size):
    assert max(on_ranks(size, one_step)) <= 1.2 * one_step(None) / size


def halves(group, folder, saves):
    model, optimizer, step = build(dtype=mx.bfloat16, master_weights=True)
    if saves:
        train(group, model, step, range(3))
        step.save(folder, "extra")
    else:
        assert step.load(folder) == "extra"
    held = state_bytes(optimizer)
    for i in range(3):
        step(*token_batch(i))
    return model.parameters(), held


def test_a_save_loads_on_any_number_of_ranks(tmp_path):
    (expected, first), (_, second) = on_ranks(2, halves, tmp_path, True)
    for size in (1, 2, 4):
        results = on_ranks(size, halves, tmp_path, False)
        assert sum(held for _, held in results) == first + second
        assert_close(results[-1][0], expected, 0 if size == 2 else 1e-2)


def later_stage(group):
    results = []
    for options in ([True, True], [False, True], [False, False]):
        model, optimizer, step = build(shard_state=options[0])
        train(group, model, step, range(2))
        step = make_train_step(model, token_loss, optimizer, shard_state=options[1], compile=False)
        results.append(train(group, model, step, range(2, 4)))
    return results


def test_a_new_step_goes_on_with_the_optimizers_state():
    for sharded, sharded_later, plain in on_ranks(2, later_stage):
        assert_close([sharded, sharded_later], [plain, plain], 0)


def mishaps(group):
    model, optimizer = scalar_model(a=mx.ones(2), b=mx.ones(2)), Adam(0.1, eps=0)
    arguments = model, lambda m, x: (m.a * x).sum() + m.b.sum(), optimizer
    refusal = error_of(make_train_step(*arguments, shard_state=True, compile=False), mx.zeros(2))
    mixed = make_train_step(*arguments, shard_state=group.rank() == 1, compile=False)
    return refusal, model.b, error_of(mixed, mx.ones(2))


def test_a_bad_update_or_option_on_one_rank_reaches_all():
    for refusal, weight, error in on_ranks(2, mishaps):
        assert "The update was not made" in refusal
        assert weight.tolist() == [1, 1]
        assert "shard_state is False on rank 0 and True on rank 1" in error


def losing_a_peer(group):
    model, optimizer, step = build("SGD")
    train(group, model, step, range(2, 5))
    before = frozen_copy(model.parameters(), optimizer.state)
    if group.rank():
        Shard.publish = lambda *_: signal.raise_signal(signal.SIGKILL)
    return error_of(step, *token_batch(0)), before, (model.parameters(), optimizer.state)


@notices_a_lost_peer
def test_a_lost_peer_leaves_the_last_completed_step():
    error, before, after = on_ranks(2, losing_a_peer, may_die=True)[0]
    assert error.startswith("RuntimeError")
    assert_close(after, before, 0)


def test_it_needs_averaging():
    with pytest.raises(ValueError, match="needs the gradients of all ranks"):
        build(averager=False)


def small_mlp():
    mx.random.seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)), mx.random.normal((5, 4))


def mean_square(model, x):
    return model(x).square().mean(), mx.array(len(x)), {}


def sum_scatter(x, group):
    """Neither the ring nor MPI has this collective, so it is made of one that they have."""
    return mx.split(mx.distributed.all_sum(x, group=group), group.size())[group.rank()]


def fully_sharded(group, options):
    model, x = small_mlp()
    model.layers[0] = nn.fully_shard(model.layers[0])
    refusal = error_of(make_train_step, model, mean_square, SGD(0.5))
    mx.distributed.sum_scatter = sum_scatter
    step = make_train_step(
        model, mean_square, SGD(0.5), max_grad_norm=0.1, compile=False, **options
    )
    norms = [step(mx.split(x, [2])[group.rank()]).grad_norm for _ in range(3)]
    return refusal, norms, model.layers[0].module.weight, model.layers[2].parameters()


@pytest.mark.skipif(not hasattr(nn, "fully_shard"), reason="this MLX has no fully_shard")
@pytest.mark.parametrize("options", [{}, {"micro_batches": 2, "update_in_backward": True}], ids=str)
def test_fully_sharded_modules_get_the_update_of_one_process(options):
    (model, x), optimizer = small_mlp(), SGD(0.5)
    norms = [update_by_hand(model, mean_square, optimizer, x, limit=0.1)[2] for _ in range(3)]
    assert min(norms) > 0.1
    shards = mx.split(model.layers[0].weight, 2)
    for (refusal, *result), shard in zip(on_ranks(2, fully_sharded, options), shards, strict=True):
        assert "sum_scatter" in refusal
        assert "shard_state=True" in refusal
        assert_close(result, [norms, shard, model.layers[2].parameters()], 1e-4)
