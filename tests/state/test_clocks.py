"""A clock or an unseeded generator gives the plain call's result, or an error."""

import datetime
import random
import secrets
import sys
import time

import mlx.core as mx
import numpy as np
import pytest
from mlx.optimizers import SGD
from support import assert_close, scalar_model

from mlx_nn_utils import make_train_step, remat

pytestmark = pytest.mark.filterwarnings("error")

SOURCES = {
    "perf_counter_ns": lambda: hash(str(time.perf_counter_ns())) % 2**20,
    "now": lambda: hash(str(datetime.datetime.now())) % 2**20,
    "SystemRandom": lambda: secrets.choice(range(2**20)),
    "default_rng": lambda: np.random.default_rng().random(),
    "Random": lambda: random.Random().random(),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_recomputation_that_gets_another_value_is_refused(name):
    read = SOURCES[name]
    fn = remat(lambda x: (x * mx.array([read(), read()])).square())
    fn(mx.ones(2))  # Without a gradient, nothing runs again.
    for transform in (mx.grad, lambda f: mx.compile(mx.grad(f))):
        with pytest.raises(RuntimeError, match=f"{name}.*pass it in"):
            transform(lambda x: remat(fn)(x).sum())(mx.ones(2))
    assert sys.getprofile() is None


@pytest.mark.parametrize("name", SOURCES)
def test_a_compiled_step_gets_a_new_value_each_time(name):
    read = SOURCES[name]
    step = make_train_step(scalar_model(w=mx.array(1.0)), lambda m: m.w * read(), SGD(0.0))
    assert len({step().loss.item() for _ in range(4)}) > 2


def test_a_clock_that_is_only_logged_changes_no_gradient():
    def timed(x, is_timed):
        if is_timed:
            log.append(time.perf_counter())
        return mx.sin(x).sum()

    log, x = [], mx.arange(3.0)
    assert_close(mx.grad(remat(timed))(x, False), mx.cos(x))
    with pytest.warns(UserWarning, match="perf_counter.*slow.*opaque"):
        assert_close(mx.grad(remat(timed))(x, True), mx.cos(x))
    assert len(log) == 1
