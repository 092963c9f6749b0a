"""Whenever a step is interrupted, it has happened whole or not at all."""

import os
import random
import signal
import sys
import threading
import time

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.optimizers import SGD
from support import scalar_model

from mlx_nn_utils import checkpoint_inplace, make_train_step
from mlx_nn_utils.engine.region import innermost
from mlx_nn_utils.training.update import loop


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


class Counting(nn.Module):
    """After n whole steps, each weight is -n, and each buffer n."""

    def __init__(self):
        super().__init__()
        self.w, self.calls = mx.zeros(2), mx.array(0.0)
        self.freeze(keys="calls")

    def __call__(self, x):
        self.calls = self.calls + 0.5
        return self.w.sum() + 0 * (x + mx.random.normal(x.shape)).sum()


class Run:
    def __init__(self, compile=True):
        self.model = nn.Module()
        self.model.blocks = [checkpoint_inplace(Counting()), Counting()]
        self.optimizer = SGD(1.0)
        self.step = make_train_step(
            self.model,
            lambda m, x: sum(block(x) for block in m.blocks),
            self.optimizer,
            micro_batches=2,
            compile=compile,
        )
        self.step(mx.ones(2))

    def steps_made(self):
        """Give the number of steps, on which all parts of the state must agree."""
        counts = {self.optimizer.step.item()}
        for block in self.model.blocks:
            counts |= {*(-block.w).tolist(), block.calls.item()}
        (count,) = counts
        assert np.isfinite(mx.random.uniform().item())
        return count


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traced again and again")
def test_a_thousand_interrupts_at_random_moments_tear_no_step():
    run, rng = Run(), random.Random(0)
    for i in range(1000):
        timer = threading.Timer(rng.uniform(0, 0.004), os.kill, (os.getpid(), signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            timer.start()
            for _ in range(1000):
                run.step(mx.ones(2 + 2 * (i // 10)))  # Some of them fall into a trace.
        timer.join()
        run.steps_made()
    assert run.steps_made() > 500


def interrupted_at(line, fn):
    """Call ``fn``, and raise at that line of the library, as a handler of any signal could."""
    count = 0

    def trace(frame, event, _):
        nonlocal count
        if "mlx_nn_utils" not in frame.f_globals.get("__name__", ""):
            return None
        count += event == "line"
        if count == line:
            count += 1
            raise KeyboardInterrupt
        return trace

    handler = signal.getsignal(signal.SIGINT)
    sys.settrace(trace)
    try:
        fn()
    except KeyboardInterrupt:
        return None
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, handler)
    return count


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traced again and again", "ignore:Exception ignored")
@pytest.mark.parametrize("how", ["compiled", "tracing", "eager", "rehearsed"])
def test_an_exception_at_any_line_tears_no_step(how, monkeypatch):
    monkeypatch.setattr(loop, "_has_room", lambda _: how != "rehearsed")
    run, rng, gains = Run(compile=how != "eager"), random.Random(0), set()
    batches = (mx.ones(4 + 2 * i if how == "tracing" else 2) for i in range(10**6))
    run.step(mx.ones(2))
    lines = interrupted_at(-1, lambda: run.step(next(batches)))
    for line in [*rng.sample(range(1, lines), 200), *range(lines - 30, lines)]:
        before = run.steps_made()
        interrupted_at(line, lambda: run.step(next(batches)))
        assert innermost.get() is None  # Or else no later block would be recomputed.
        gains.add(run.steps_made() - before)
        run.step(mx.ones(2))
    assert gains == {0, 1}


def test_the_first_interrupt_waits_for_the_step_and_a_second_does_not():
    def loss(model, signals):
        for _ in range(signals):
            signal.raise_signal(signal.SIGINT)
            time.sleep(0)
        return model.weight.sum()

    optimizer = SGD(0.1)
    step = make_train_step(nn.Linear(1, 1), loss, optimizer, compile=False)
    for signals in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            step(signals)
        assert optimizer.step.item() == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("room", "rate", "steps"), [(True, 1, 1), (False, 0.5, 2)])
def test_an_error_while_the_update_is_evaluated_tears_no_step(make, room, rate, steps, monkeypatch):
    """Only an update that needs no check is committed before it is evaluated."""

    def failing(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(loop, "_has_room", lambda _: room)
    model, optimizer = scalar_model(w=mx.array(0.0)), SGD(rate)
    step = make(model, lambda m: 2 * m.w, optimizer)
    step()
    with monkeypatch.context() as patch:
        patch.setattr(loop, "eval_arrays", failing)
        with pytest.raises(RuntimeError, match="out of memory"):
            step()
    assert (optimizer.step.item(), model.w.item()) == (steps, -2 * rate * steps)
    assert not step().skipped
