"""The invariant, on models, wrappings and policies drawn from a seed."""

import random
import zlib

import mlx.core as mx
import mlx.nn as nn
import pytest
from support import Block, assert_unchanged_by, loss_and_state

from mlx_nn_utils import checkpoint, checkpoint_inplace, policies, remat

WIDTH = 32


class Notes:
    def __init__(self):
        self.terms, self.memory, self.count = [], mx.zeros((4, WIDTH)), 0


class Stateful(nn.Module):
    """Reads and writes an object that other layers share."""

    def __init__(self, notes):
        super().__init__()
        self.linear, self.notes = nn.Linear(WIDTH, WIDTH), notes

    def __call__(self, x):
        notes = self.notes
        notes.count += 1
        notes.memory[notes.count % 4] = self.linear(x).mean(0)
        notes.terms.append(x.square().mean())
        return x + notes.memory / notes.count


class Residual(nn.Sequential):
    def __call__(self, x):
        return x + mx.tanh(super().__call__(x))


def draw_module(rng, notes, depth):
    if depth and rng.random() < 0.7:
        members = [draw_module(rng, notes, depth - 1) for _ in range(rng.randint(1, 3))]
        return Residual(*members, *members[: rng.randint(0, 1)])
    return rng.choice(
        [
            lambda: nn.Linear(WIDTH, WIDTH),
            lambda: nn.Linear(WIDTH, WIDTH).freeze(),
            lambda: nn.QuantizedLinear(WIDTH, WIDTH, group_size=32),
            lambda: nn.Dropout(0.3),
            lambda: nn.RMSNorm(WIDTH),
            lambda: Block(WIDTH, batch_norm=True),
            lambda: Stateful(notes),
        ]
    )()


def draw_policy(rng):
    salt = rng.randrange(100)
    return rng.choice(
        [
            policies.nothing_saveable,
            policies.dots_saveable,
            policies.everything_saveable,
            lambda path, module: zlib.crc32(path.encode(), salt) % 2 == 0,
        ]
    )


def wrap_at_random(rng, model):
    for module in model.modules():
        if rng.random() < 0.4:
            checkpoint_inplace(module, policy=draw_policy(rng))
    policy = draw_policy(rng)
    return rng.choice(
        [
            remat(model, policy=policy),
            checkpoint(model, lambda x: model(x), policy=policy),
            remat(lambda x: remat(model)(x), policy=policy),
        ]
    )


@pytest.mark.parametrize("seed", range(60))
def test_invariant(seed):
    compiled = seed % 6 == 0

    def scenario(wrap):
        rng, notes = random.Random(seed), Notes()
        model = Residual(nn.Linear(WIDTH, WIDTH), *(draw_module(rng, notes, 2) for _ in range(2)))
        fn = wrap(model)

        def loss(x):
            notes.terms.clear()
            return fn(x).square().mean() + sum(notes.terms[::2]), dict(vars(notes))

        return loss_and_state(model, loss, mx.random.normal((4, WIDTH)), compiled=compiled)

    assert_unchanged_by(lambda model: wrap_at_random(random.Random(seed), model), scenario, 1e-4)
