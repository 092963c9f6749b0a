import mlx.core as mx
import numpy as np
import pytest
from support import assert_close

from mlx_nn_utils import nonzero_mean, nonzero_scale


@pytest.mark.parametrize("axis", [None, 0, 1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_against_numpy_masked_arrays(seed, axis):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=(4, 5, 3)) * (rng.random((4, 5, 3)) < 0.5)).astype(np.float32)
    masked = np.ma.masked_equal(x, 0)
    spread = np.ma.filled(masked.std(axis, keepdims=True), 0)
    for given in (mx.array(x), list(mx.array(x))):
        assert_close(nonzero_mean(given, axis), np.asarray(np.ma.filled(masked.mean(axis), 0)))
        assert_close(nonzero_scale(given, axis), x / np.where(spread > 0, spread, 1), 1e-4)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
@pytest.mark.parametrize("value", [0.0, 0.1, -60000.0])
def test_constant_input_stays_and_has_finite_gradients(value, dtype):
    x = mx.array([value] * 999 + [0.0]).astype(dtype)
    assert_close(nonzero_scale(x), x, 0)
    assert_close(nonzero_mean(x), x[0], 1e-4)
    assert mx.isfinite(mx.grad(lambda x: nonzero_scale(x)[0] + nonzero_mean(x))(x)).all()


@pytest.mark.parametrize("size", [1e-30, 1e30])
def test_scale_does_not_depend_on_the_magnitude(size):
    assert_close(nonzero_scale(mx.array([0.0, 1.0, 3.0]) * size), np.array([0.0, 1.0, 3.0]))


def test_integers_give_float32():
    assert_close(nonzero_mean(mx.array([0, 1, 2])), mx.array(1.5))


@pytest.mark.parametrize("bad", [[], [mx.ones(2), mx.ones(3)], [1.0], {"a": mx.ones(1)}])
@pytest.mark.parametrize("fn", [nonzero_mean, nonzero_scale])
def test_bad_input(fn, bad):
    with pytest.raises(ValueError, match=rf"\[{fn.__name__}\].*of one shape"):
        fn(bad)
