#!/usr/bin/env python3
"""Train one trunk for three tasks whose losses differ in size, with a cut point.

python examples/multi_loss.py
"""

from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Adam

from mlx_nn_utils import CutPoint, make_train_step, nonzero_mean, nonzero_scale

SCALES = (1.0, 3.0, 0.3)


class MultiTask(nn.Module):
    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.trunk = nn.Sequential(nn.Linear(4, 64), nn.tanh, nn.Linear(64, 32), nn.tanh)
        self.heads = [nn.Linear(32, 1) for _ in SCALES]


def task_loss(head: nn.Linear, target: mx.array, known: mx.array, hidden: mx.array) -> mx.array:
    return ((head(hidden)[:, 0] - target).square() * known).sum() / mx.maximum(known.sum(), 1)


def loss_fn(model: MultiTask, x: mx.array, targets: mx.array, known: mx.array) -> mx.array:
    cut = CutPoint(model.trunk(x))
    gradients = [
        cut.backward(partial(task_loss, head, targets[:, task], known[:, task]))
        for task, head in enumerate(model.heads)
    ]
    # Give each task the same say in the trunk, and count it only in the rows that it labels.
    return cut.continue_backward(nonzero_mean([nonzero_scale(g) for g in gradients]))


def make_batch(rows: int = 128) -> tuple[mx.array, mx.array, mx.array]:
    x = mx.random.normal((rows, 4))
    tasks = mx.stack([mx.sin(x[:, 0]), mx.tanh(x[:, 1] + x[:, 2]), mx.abs(x[:, 3])], axis=1)
    return x, tasks * mx.array(SCALES), mx.random.bernoulli(0.6, tasks.shape)


def main() -> None:
    mx.random.seed(0)
    step = make_train_step(MultiTask(), loss_fn, Adam(1e-2))
    losses = [float(step(*make_batch()).loss) for _ in range(200)]
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")


if __name__ == "__main__":
    main()
