"""float64 runs only on the CPU, so on a GPU these fail if an operation of ours touches it."""

import mlx.core as mx
import mlx.nn as nn
import pytest
from mlx.optimizers import SGD
from support import assert_close, assert_unchanged_by, loss_and_state

from mlx_nn_utils import (
    CutPoint,
    ScannedModule,
    checkpoint_inplace,
    chunked_loss,
    make_eval_step,
    make_train_step,
    nonzero_mean,
    nonzero_scale,
    policies,
    remat,
    scan,
)


def on_cpu(fn, *args):
    with mx.stream(mx.cpu):
        return fn(*args)


def double(x):
    return x.astype(mx.float64, stream=mx.cpu)


def single(x):
    return x.astype(mx.float32, stream=mx.cpu)


class Precise(nn.Module):
    """Holds a float64 table that it uses on the CPU, and another that it never uses."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.table, self.unused = double(mx.arange(4.0)), double(mx.ones(2))
        self.tied = self.table
        self.freeze(recurse=False)
        mx.eval(self.table, self.unused)

    def __call__(self, x):
        return single(on_cpu(mx.sin, mx.add(double(self.linear(x)), self.table, stream=mx.cpu)))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("policy", [policies.nothing_saveable, policies.dots_saveable])
def test_a_block_with_float64_tables(policy, compiled):
    def scenario(wrap):
        model, x = wrap(Precise()), mx.random.normal((3, 4))
        return loss_and_state(model, lambda x: model(model(x)).sum(), x, compiled=compiled)

    assert_unchanged_by(lambda module: checkpoint_inplace(module, policy=policy), scenario)


def cut(x):
    point = CutPoint(x)
    for fn in (mx.sin, mx.cos):
        point.backward(lambda h, fn=fn: on_cpu(lambda: fn(h).sum()))
    return point.continue_backward(point.backward(lambda h: on_cpu(mx.sum, h)))


def sum_of_sines(x):
    return on_cpu(lambda: mx.sin(x).sum())


def scanned(x):
    _, ys = scan(lambda c, row: (on_cpu(mx.add, c, row), sum_of_sines(row)), double(mx.ones(4)), x)
    return on_cpu(mx.sum, ys)


TOOLS = {
    "remat": remat(sum_of_sines),
    "chunked_loss": lambda x: chunked_loss(sum_of_sines, x, chunk_size=2),
    "scan": scanned,
    "CutPoint": cut,
    "nonzero": lambda x: sum_of_sines(nonzero_mean([nonzero_scale(x), x])),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_float64_through_a_tool_gives_what_the_cpu_gives(tool):
    def results(x):
        def loss(x):
            return single(TOOLS[tool](double(x)))

        return mx.value_and_grad(loss)(x), mx.jvp(loss, [x], [x])

    x = mx.random.normal((5, 4))
    assert_close(results(x), on_cpu(results, x))


def test_stacked_float64_tables():
    layers, x = [Precise(), Precise()], mx.random.normal((3, 4))
    stack = ScannedModule(layers)
    assert_close(*(mx.grad(lambda x, f=f: f(x).sum())(x) for f in (stack, nn.Sequential(*layers))))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_step_with_float64_in_the_model_the_batch_and_the_metrics(compiled, tmp_path):
    def scenario():
        mx.random.seed(0)
        model, x = Precise(), mx.random.normal((4, 4))

        def loss(model, x, y):
            return (model(x) - single(y)).square().mean(), None, {"y": on_cpu(mx.mean, y)}

        step = make_train_step(model, loss, SGD(0.1), micro_batches=2, compile=compiled)
        first = step(x, double(x))
        model.tied = on_cpu(mx.add, model.table, 0)
        second = step(x, double(x))
        step.save(tmp_path)
        step.load(tmp_path)
        evaluate = make_eval_step(model, loss, compile=compiled)
        both = evaluate(x, double(x)) + evaluate(-x, double(x))
        return tuple(first), tuple(second), tuple(both), model.parameters()

    assert_close(scenario(), on_cpu(scenario))
