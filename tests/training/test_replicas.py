"""The train step on real ranks."""

import os
import signal
from contextlib import suppress

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD
from mlx.utils import tree_map
from ranks import error_of, on_ranks
from support import (
    Block,
    TokenModel,
    assert_close,
    frozen_copy,
    notices_a_lost_peer,
    scalar_model,
    token_batch,
    token_loss,
    update_by_hand,
)

from mlx_nn_utils import GradientAverager, make_eval_step, make_train_step, policies

pytestmark = pytest.mark.slow


def build(seed=0, loss=token_loss, **options):
    mx.random.seed(seed)
    model, optimizer = TokenModel(), SGD(0.1, momentum=0.9)
    return model, optimizer, make_train_step(model, loss, optimizer, **options)


def batches(size):
    """Give uneven batches, in one of which all of rank 0's rows are masked."""
    for i in range(20):
        tokens, mask = token_batch(i, rows=9)
        if i == 3:
            mask[::size] = False
        yield tokens, mask


def training(group):
    model, _, step = build(max_grad_norm=1.0, micro_batches=2, remat_policy=policies.dots_saveable)
    rows = slice(group.rank(), None, group.size())
    results = [tuple(step(tokens[rows], mask[rows])) for tokens, mask in batches(group.size())]
    return model.parameters(), results


@pytest.mark.parametrize(
    ("size", "backend"),
    [(2, "ring"), (3, "ring"), (3, "mpi"), pytest.param(4, "ring", marks=pytest.mark.exhaustive)],
)
def test_twenty_steps_end_on_the_weights_of_one_process(size, backend):
    first, *others = on_ranks(size, training, backend=backend)
    model, optimizer, _ = build()
    results = [update_by_hand(model, token_loss, optimizer, *b, limit=1.0) for b in batches(size)]
    assert_close(first, [model.parameters(), results], 1e-4)
    for other in others:
        assert_close(other, first, 0)


def mishaps(group):
    odd, report = group.rank() == 1, {}
    report["seeds"] = error_of(build(seed=int(odd))[2], *token_batch(0))

    def loss(model, tokens, mask, factor):
        if factor is None:
            raise KeyError("mine")
        value, weight, _ = token_loss(model, tokens, mask)
        return value * factor, weight

    model, optimizer, step = build(loss=loss, compile=False)
    step(*token_batch(group.rank()), 1.0)
    report["before"] = tree_map(np.array, [model.parameters(), optimizer.state])
    report["skipped"] = step(*token_batch(1), float("inf") if odd else 1.0).skipped
    report["raised"] = error_of(step, *token_batch(1), None if odd else 1.0)
    report["after"] = tree_map(np.array, [model.parameters(), optimizer.state])
    report["goes on"] = float(step(*token_batch(group.rank()), 1.0).loss)
    if odd:
        model.blocks[0].freeze()
    report["frozen"] = error_of(step, *token_batch(1), 1.0)
    model.unfreeze()
    if odd:
        model.embed.weight = model.embed.weight + 1
    report["replaced"] = error_of(step, *token_batch(1), 1.0)
    return report


def test_what_goes_wrong_on_one_rank_reaches_all():
    first, second = on_ranks(2, mishaps)
    for name in ("seeds", "skipped", "goes on", "frozen", "replaced"):
        assert first[name] == second[name]
    assert "different weights: embed.weight" in first["seeds"]
    assert "mx.random.seed" in first["seeds"]
    assert first["skipped"] is True
    assert "failed on 1 other rank" in first["raised"]
    assert second["raised"] == "KeyError: 'mine'"
    assert "frozen on rank 1" in first["frozen"]
    assert "embed.weight" in first["replaced"]
    for report in (first, second):
        assert_close(report["after"], report["before"], 0)


def losing_a_rank(group, when):
    model, optimizer, step = build(compile=False, averager=GradientAverager(bucket_size=256))
    step(*token_batch(group.rank()))
    before = tree_map(np.array, [model.parameters(), optimizer.state])
    if group.rank() == 1:
        all_sum = mx.distributed.all_sum

        def dying(x, **options):
            if when == "between steps" or x.size > 100:
                os.kill(os.getpid(), signal.SIGKILL)
            return all_sum(x, **options)

        mx.distributed.all_sum = dying
    return error_of(step, *token_batch(5)), [model.parameters(), optimizer.state], before


@notices_a_lost_peer
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("when", ["between steps", "among the gradients"])
def test_survivors_of_a_killed_rank_get_an_error_and_keep_their_weights(size, when):
    results = on_ranks(size, losing_a_rank, when, may_die=True)
    assert results.pop(1) is None
    for error, after, before in results:
        assert error.startswith("RuntimeError"), error
        assert_close(after, before, 0)


def with_batch_norm(group):
    mx.random.seed(0)
    model = Block(dropout=0, batch_norm=True)
    make_train_step(model, lambda m, x: m(x).mean(), SGD(0.1))(mx.full((2, 8), 1.0 + group.rank()))
    return model.parameters()


def test_batch_statistics_are_shared():
    first, second = on_ranks(2, with_batch_norm)
    assert_close(first, second, 0)
    assert_close(first["norm"]["running_mean"], np.full(8, 0.15))


def tensor_parallel(group=None):
    mx.random.seed(0)
    layers, x = [nn.Linear(4, 8), nn.Linear(8, 4)], mx.random.normal((3, 4))
    if group:
        shard = nn.layers.distributed.shard_linear
        layers = [shard(layers[0], "all-to-sharded"), shard(layers[1], "sharded-to-all")]
    model = nn.Sequential(layers[0], mx.tanh, layers[1])
    arguments = model, lambda m, x: m(x).square().sum(), SGD(0.1)
    step = make_train_step(*arguments, averager=False, max_grad_norm=0.5)
    return [step(x)[:3] for _ in range(3)], error_of(lambda: make_train_step(*arguments)(x))


def test_sharded_layers_need_averager_false_and_have_one_norm():
    for results, error in on_ranks(2, tensor_parallel):
        assert "Pass averager=False" in error
        assert_close(results, tensor_parallel()[0])


class Tracking(nn.Module):
    """Keeps a running mean and a count of its own."""

    def __init__(self):
        super().__init__()
        self.w, self.mean, self.count = mx.array(1.0), mx.array(0.0), mx.array(2**40 + 1)
        self.freeze(keys=["mean", "count"])

    def __call__(self, x):
        self.mean = 0.25 * self.mean + 0.75 * x.mean()
        self.count += (x > 1).sum()
        return self.w * x


def own_buffers(group):
    model, outside = Tracking(), nn.BatchNorm(1)
    step = make_train_step(model, lambda m, x: m(x).mean() + outside(x).sum(), SGD(0.1))
    step(mx.full((2, 1), 1.0 + group.rank()))
    return model.mean, model.count, outside.running_mean


def test_buffers_that_the_loss_writes_are_the_same_on_all_ranks():
    for result in on_ranks(2, own_buffers):
        assert_close(result, (1.125, np.array(2**40 + 1), np.array([0.15])))


def disagreements(group, folder):
    odd, report, x = group.rank() == 1, {}, mx.ones(2)

    def loss(model, x, names=("a", "b")):
        return model.w * x.mean(), None, {name: mx.array(ord(name)) for name in names}

    model, optimizer = scalar_model(w=mx.array(1.0)), SGD(0.5, momentum=0.5)
    step = make_train_step(model, loss, optimizer, micro_batches=2, compile=False)
    evaluate = make_eval_step(model, loss, compile=False)
    step(x)
    report["before"] = frozen_copy(model.parameters(), optimizer.state)
    optimizer.learning_rate = 0.25 if odd else 0.5
    report["rate"] = error_of(step, x)
    optimizer.learning_rate, optimizer.momentum = 0.5, 0.25 if odd else 0.5
    report["momentum"] = error_of(step, x)
    optimizer.momentum = 0.5
    report["metrics"] = error_of(step, x, names="ac" if odd else "ab")
    report["evaluates"] = error_of(evaluate if odd else step, x)
    report["saves"] = error_of(step.save, folder) if odd else error_of(step, x)
    report["no save"] = error_of(step.load, folder)
    report["bad batch"] = error_of(step, [x, mx.ones(3)] if odd else x)
    report["after"] = frozen_copy(model.parameters(), optimizer.state)
    report["order"] = step(x[:1] if odd else x, names="ba" if odd else "ab").metrics
    report["evaluated"] = tuple(evaluate(mx.full(3 if odd else 1, 4.0 * odd)))[:2], model.w
    return report


def test_ranks_that_come_to_differ_all_raise_and_can_go_on(tmp_path):
    reports = on_ranks(2, disagreements, tmp_path)
    for report in reports:
        assert "SGD's learning_rate is 0.5 on rank 0 and 0.25 on rank 1" in report["rate"]
        assert "SGD's momentum is 0.5 on rank 0" in report["momentum"]
        assert "the metric b is float32 () on rank 0 and missing on rank 1" in report["metrics"]
        assert "rank 0 begins a train step while rank 1 calls an eval step" in report["evaluates"]
        assert "while rank 1 calls save" in report["saves"]
        assert report["no save"].startswith("NoCheckpointError: [load]")
        assert "Error" in report["bad batch"]
        assert_close(report["after"], report["before"], 0)
        assert_close(report["order"], {"a": 97.0, "b": 98.0})
        assert_close(report["evaluated"], ((-0.75, 4.0), -0.25))


def interrupted(group):
    def loss(model):
        if group.rank() == 1:
            signal.raise_signal(signal.SIGINT)
        return model.w

    model = scalar_model(w=mx.array(1.0))
    step = make_train_step(model, loss, SGD(0.25), compile=False)
    for _ in range(2):
        with suppress(KeyboardInterrupt):
            step()
    return model.w


def test_a_rank_that_catches_an_interrupt_stays_in_step():
    assert on_ranks(2, interrupted) == [0.5, 0.5]


def leaving_early(group):
    _, _, step = build(compile=False)
    return [error_of(step, *token_batch(i)) for i in range(1 if group.rank() else 2)]


@notices_a_lost_peer
def test_a_rank_that_leaves_the_loop_early_is_noticed():
    stayed, left = on_ranks(2, leaving_early)
    assert stayed[:1] == left == ["no error"]
    assert stayed[1].startswith("RuntimeError")


class Noisy(SGD):
    draw = staticmethod(lambda shape: mx.random.normal(shape))

    def apply_single(self, gradient, parameter, state):
        return super().apply_single(gradient + self.draw(parameter.shape), parameter, state)


class NumpyNoisy(Noisy):
    draw = staticmethod(lambda shape: mx.array(np.random.normal(size=shape)))


def noisy_optimizers(group):
    report = []
    for options in ({}, {"compile": False}, {"update_in_backward": True}, {"shard_state": True}):
        model = scalar_model(a=mx.zeros(3), b=mx.zeros(3))
        step = make_train_step(model, lambda m: 0 * (m.a + m.b).sum(), Noisy(1.0), **options)
        mx.random.seed(group.rank())
        report.append([(step(), model.a)[1] for _ in range(2)])
    own = mx.random.uniform()
    np.random.seed(group.rank())
    return report, own, error_of(make_train_step(model, lambda m: m.a.sum(), NumpyNoisy(1.0)))


def test_an_optimizer_that_draws_random_numbers_draws_the_same_on_all_ranks():
    (first, own, error), (second, other, _) = on_ranks(2, noisy_optimizers)
    assert_close(first, second, 0)
    assert all((after != 2 * before).all() and before.all() for before, after in first)
    assert own != other
    assert "random generator" in error


def tensor_parallel_options(group=None):
    mx.random.seed(0)
    blocks = [nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)) for _ in range(3)]
    for block in blocks if group else ():
        shard = nn.layers.distributed.shard_linear
        block.layers[0] = shard(block.layers[0], "all-to-sharded")
        block.layers[2] = shard(block.layers[2], "sharded-to-all")
    options = {"max_grad_norm": 0.1, "micro_batches": 2, "averager": False}
    options |= {"update_in_backward": True, "memory_budget": 2**20} if group else {}
    model = nn.Sequential(*blocks)
    step = make_train_step(model, lambda m, x: m(x).square().mean(), SGD(0.5), **options)
    return [step(mx.arange(12.0).reshape(3, 4))[:3] for _ in range(3)]


def test_sharded_layers_go_with_a_budget_and_updating_in_backward():
    for results in on_ranks(2, tensor_parallel_options):
        assert_close(results, tensor_parallel_options())
