"""Rounding keeps an update that is far smaller than a step of the grid."""

import mlx.core as mx
import numpy as np
import pytest

pytest.importorskip("exporting")

from mlx_nn_utils.finetune.export.rounding import Calibration, narrowed, rounded
from mlx_nn_utils.finetune.export.storage import Matrix, Storage, pack, unpack

FOUR_BITS = Storage(4, "affine", 64, mx.bfloat16)
GRIDS = [
    FOUR_BITS,
    Storage(3, "affine", 32, mx.float16),
    Storage(8, "affine", 128, mx.float32),
    Storage(4, "mxfp4", 32, mx.uint8),
    Storage(4, "nvfp4", 16, mx.uint8),
    Storage(8, "mxfp8", 32, mx.uint8),
]


def stored(storage, rows=512):
    weights = mx.random.normal((rows, 256))
    weights = weights.astype(storage.dtype) if storage.mode == "affine" else weights
    arrays = mx.quantize(weights, **storage.settings)
    return Matrix(dict(zip(("weight", "scales", "biases"), arrays, strict=False)), storage)


def inputs(seed, rows=600):
    """As in a model, a few directions carry most of the energy."""
    mixing = np.random.default_rng(0).normal(size=(256, 256)) / np.arange(1, 257)[:, None]
    return (np.random.default_rng(seed).normal(size=(rows, 256)) @ mixing).astype(np.float32)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_codes_are_packed_as_mlx_reads_them(bits):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, 64), dtype=np.uint8)
    read = mx.dequantize(pack(codes, bits), mx.ones((3, 2)), mx.zeros((3, 2)), 32, bits)
    assert read.tolist() == codes.tolist() == unpack(pack(codes, bits), bits).tolist()


@pytest.mark.parametrize("storage", GRIDS, ids=str)
def test_chance_keeps_a_small_update_on_the_old_grid(storage):
    base = stored(storage)
    update = 0.1 * 2.0**-storage.bits * mx.random.normal(base.shape)
    result = rounded(base.values() + update, storage, np.random.default_rng(0), base)
    share = ((result.values() - base.values()) * update).sum() / update.square().sum()
    assert 0.9 < share < 1.1
    assert mx.array_equal(result.arrays["scales"], base.arrays["scales"])


@pytest.mark.parametrize("storage", GRIDS, ids=str)
def test_a_large_update_gets_a_new_grid(storage):
    base = stored(storage, rows=16)
    wanted = 4 * mx.random.normal(base.shape)
    plain = mx.dequantize(*mx.quantize(wanted, **storage.settings), **storage.settings)
    result = rounded(wanted, storage, np.random.default_rng(0), base).values()
    assert mx.linalg.norm(result - wanted) < 1.6 * mx.linalg.norm(plain - wanted)


@pytest.mark.parametrize("dtype", [mx.bfloat16, mx.float16])
def test_sixteen_bits_are_right_on_average(dtype):
    for value in (1.0001, -1.0001, 0.99995, -3e-8, 0.0, 2.0):
        results = narrowed(mx.full(200_000, value), dtype, np.random.default_rng(0))
        mean = np.array(results.astype(mx.float32)).mean(dtype=np.float64)
        assert mean == pytest.approx(value, rel=2e-5 if abs(value) > 0.5 else 2e-2)


def test_calibration_keeps_the_output_on_new_inputs_with_little_noise():
    base, x = stored(FOUR_BITS), mx.array(inputs(2))
    update = 0.005 * mx.random.normal((512, 4)) @ mx.random.normal((4, 256))

    def lost(guide):
        result = rounded(base.values() + update, FOUR_BITS, guide, base).values()
        return (x @ (result - base.values() - update).T).var() / (x @ update.T).var()

    assert (
        lost(Calibration.of(inputs(1))) < 0.5 < 0.99 < lost(None) < lost(np.random.default_rng(0))
    )


def test_the_refit_is_the_least_squares_solution():
    storage = Storage(4, "affine", 64, mx.float32)
    base, calibration = stored(storage, rows=1), Calibration.of(inputs(1))
    wanted = np.array(base.values() + 1e-4 * mx.random.normal(base.shape), np.float64)
    groups = np.repeat(np.eye(4), 64, axis=0)
    design = np.hstack([groups * unpack(base.arrays["weight"], 4).T, groups])
    root = np.linalg.cholesky(calibration.moments.astype(np.float64)).T
    best = design @ np.linalg.lstsq(root @ design, root @ wanted[0], rcond=None)[0]
    result = np.array(rounded(mx.array(wanted), storage, calibration, base).values())[0]
    assert np.abs(result - best).max() < 0.05 * np.abs(np.array(base.values()) - best).max()


def test_feedback_beats_the_nearest_codes_on_a_new_grid():
    storage = Storage(8, "affine", 32, mx.float16, is_symmetric=True)  # Nothing is refitted.
    wanted, x = mx.random.normal((64, 256)), mx.array(inputs(2))
    fed, nearest = (
        (x @ (rounded(wanted, storage, guide, None).values() - wanted).T).var()
        for guide in (Calibration.of(inputs(1)), None)
    )
    assert fed < 0.2 * nearest


@pytest.mark.parametrize("x", [np.zeros((9, 256), np.float32), inputs(1)], ids=["dead", "live"])
def test_no_update_changes_no_weight_even_in_constant_groups(x):
    weights = mx.random.normal((8, 256)).at[:4].multiply(0).at[:2].add(1).astype(mx.bfloat16)
    arrays = zip(("weight", "scales", "biases"), mx.quantize(weights), strict=True)
    base = Matrix(dict(arrays), FOUR_BITS)
    result = rounded(base.values(), FOUR_BITS, Calibration.of(x), base)
    assert mx.allclose(result.values(), base.values(), atol=1e-6)
