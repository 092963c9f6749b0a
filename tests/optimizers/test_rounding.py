"""Stochastic rounding goes to a neighbour, is right on average, and has independent noise."""

import mlx.core as mx
import numpy as np
import pytest
from support import as_numpy

from mlx_nn_utils.optimizers.rounding import Rounder, _to_bfloat16

halves = pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16], ids=str)


def rounded(x, dtype, seed=0, name="w", **more):
    return Rounder(mx.array(seed), ["w", "v"])(name, x, dtype, **more)


def every_value(dtype):
    return mx.arange(2**16, dtype=mx.uint32).astype(mx.uint16).view(dtype)


def check_exact_values(dtype):
    values = every_value(dtype)
    result = rounded(values.astype(mx.float32), dtype)
    is_same = result.view(mx.uint16) == values.view(mx.uint16)
    is_subnormal = mx.abs(values.astype(mx.float32)) < 2.0**-126  # A GPU takes those for 0.
    is_spared = is_subnormal & (values != 0) & (mx.default_device() != mx.cpu)
    assert mx.where(mx.isnan(values), mx.isnan(result), is_same | is_spared).all()


def check_chances(dtype, share):
    """Try every gap, with the subnormal ones and those at powers of two, in both directions."""
    values = as_numpy(mx.nan_to_num(every_value(dtype))).astype(np.float64)
    values = np.unique(values[(abs(values) > 1e-30) | (dtype == mx.float16)])
    low, high = (x[values[:-1] * values[1:] >= 0] for x in (values[:-1], values[1:]))
    x = mx.array((low + share * (high - low)).astype(np.float32))
    result = as_numpy(rounded(mx.broadcast_to(x, (64, x.size)), dtype)).astype(np.float64)
    assert ((result == low) | (result == high)).all()
    powers = [abs(np.frexp(ends)[0]) == 0.5 for ends in (low, high)]
    for columns in (low == low, abs(high) < 2**-14, *powers):
        ups = (result == high)[:, columns]
        assert abs(ups.mean() - share) < 4 * (share * (1 - share) / ups.size) ** 0.5


@halves
def test_what_the_dtype_holds_keeps_its_bits(dtype):
    check_exact_values(dtype)


@halves
@pytest.mark.parametrize("share", [2**-10, 0.25, 0.5, 1 - 2**-5])
def test_each_neighbour_has_its_chance(dtype, share):
    check_chances(dtype, share)


@halves
@pytest.mark.fused
def test_a_fused_kernel_rounds_alike(dtype):
    check_exact_values(dtype)
    check_chances(dtype, 0.25)


def test_bfloat16_leaves_the_nearest_value_when_the_noise_is_below_the_way_to_it():
    """Saved runs go on with the same bits only as long as this holds."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=2**16) * 10.0 ** rng.uniform(-20, 20, 2**16)).astype(np.float32)
    x[:256] = 1 + (2 * np.arange(256) + 1) / 256  # Many of these are ties.
    near = as_numpy(mx.array(x).astype(mx.bfloat16)).astype(np.float64)
    rest, gap = x - near, 2.0 ** (np.frexp(x)[1] - 8)
    noise = rng.integers(0, 2**32, x.size)
    noise[::2] = (abs(rest) / gap * 2**32 - rng.integers(-99, 99, x.size)).clip(0)[::2]
    moves = abs(rest) > gap * noise.astype(np.float32) / 2**32
    result = _to_bfloat16(mx.array(x), [mx.array(noise.astype(np.uint32))])
    assert (as_numpy(result) == near + moves * np.sign(rest) * gap).all()


@halves
def test_every_kind_of_nan_stays_one(dtype):
    bits = mx.array([0x7F800001, 0x7FC00000, 0x7FFFFFFF, 0xFFFFFFFF], mx.uint32)
    assert mx.isnan(rounded(mx.tile(bits, 64).view(mx.float32), dtype)).all()


def test_what_overflows_becomes_infinite():
    assert rounded(mx.array([7e4, -1e30]), mx.float16).tolist() == [mx.inf, -mx.inf]


def test_the_noise_is_independent_between_steps_entries_and_arrays():
    x = mx.full((16, 16), 1 + 2**-8)
    coins = [[as_numpy(rounded(x, mx.bfloat16, s, n)) > 1 for s in range(256)] for n in "wv"]
    first, second = 2.0 * np.array(coins).reshape(2, 256, -1) - 1
    entries = np.concatenate([first, second], 1)
    for samples in (entries, first.T):  # Pairs of entries over the steps, and pairs of steps.
        products = (samples.T @ samples)[np.triu_indices(samples.shape[1], 1)] / 16
        assert abs(products.mean()) < 0.02
        assert abs(products.std() - 1) < 0.05
    assert abs(entries.sum(0) / 16).max() < 4.5
    assert abs((entries[1:] * entries[:-1]).sum(0) / 16).max() < 4.5


@pytest.mark.parametrize("shape", [(40,), (40, 3), (40, 2, 5)])
def test_rows_are_rounded_as_in_their_array(shape):
    x = mx.random.normal(shape)
    assert (rounded(x[7:], mx.bfloat16, first_row=7) == rounded(x, mx.bfloat16)[7:]).all()


def test_more_entries_than_an_int32_counts_are_no_obstacle():
    shape = (2**18, 2**14)
    assert rounded(mx.broadcast_to(mx.array(1.1), shape), mx.bfloat16).shape == shape
