"""Rounding weights to a storage so that a small update survives.

Note [Keeping an update]
Fine-tuning moves a weight by a few hundredths of a step of a 4-bit grid, so rounding to the nearest
code takes it back. What must be kept is not each weight but the layer's output. So each row's
scales and biases are first fitted to that output, by least squares on inputs that the layer really
gets. Then the columns are rounded in order, and each passes its error on to those that follow, as
in GPTQ. Without such inputs, a weight rounds up with the probability that makes it right on
average. Both ways keep the base's grid, since a new one would add the noise of a second rounding.
"""

from dataclasses import dataclass
from functools import cache

import mlx.core as mx
import numpy as np

from .storage import Codes, Floats, Matrix, Storage, floats, pack, spans

_DAMPING = 0.01
"""The share of the inputs' mean energy that every direction gets, so that none is free to drift."""
_COLUMNS_AT_ONCE = 32


@dataclass(frozen=True)
class Calibration:
    """What a layer's inputs say about some of its columns.

    Attributes:
        moments: The inputs' second moments. An error ``e`` in a row costs ``e @ moments @ e``.
        feedback: Row ``j`` says how much of each earlier column's error column ``j`` takes on.
    """

    moments: Floats
    feedback: Floats

    @classmethod
    def of(cls, inputs: Floats) -> "Calibration":
        """Take the inputs of these columns, a row for each token."""
        moments = (inputs.T @ inputs).astype(np.float64)
        moments /= moments.diagonal().mean() or 1
        moments += _DAMPING * np.eye(len(moments))
        upper = np.linalg.cholesky(moments[::-1, ::-1])[::-1, ::-1]
        feedback = np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
        return cls(moments.astype(np.float32), feedback)


Guide = Calibration | np.random.Generator | None
"""What decides between two codes: the layer's inputs, chance, or with None the distance."""


def rounded(weights: mx.array, storage: Storage, guide: Guide, base: Matrix | None) -> Matrix:
    """Round float32 ``weights``. They stay on the grid of ``base`` where it still holds them."""
    chance = guide if isinstance(guide, np.random.Generator) else None
    if storage.is_dense:
        return Matrix({"weight": narrowed(weights, storage.dtype, chance)}, storage)
    if storage.mode == "affine":
        return _to_affine(weights, storage, guide, base)
    return _to_small_floats(weights, storage, chance, base)


def narrowed(values: mx.array, dtype: mx.Dtype, chance: np.random.Generator | None) -> mx.array:
    """Cast to ``dtype``. With ``chance``, each value is right on average."""
    nearest = values.astype(dtype)
    if chance is None or dtype.size >= values.dtype.size:
        return nearest
    near = nearest.astype(values.dtype)
    bits = nearest.view(mx.uint16)
    other = mx.where(values.abs() > near.abs(), bits + 1, bits - 1).view(dtype)
    share = (values - near) / (other.astype(values.dtype) - near)
    return mx.where(mx.array(chance.random(values.shape, np.float32)) < share, other, nearest)


def _to_affine(weights: mx.array, storage: Storage, guide: Guide, base: Matrix | None) -> Matrix:
    top = 2**storage.bits - 1
    groups = floats(weights).reshape(len(weights), -1, storage.group_size)
    scales, biases = _new_grid(weights, storage)
    if base:
        old = [floats(base.arrays[key])[..., None] for key in ("scales", "biases")]
        is_inside = np.abs(_steps(groups, *old) - top / 2) <= top / 2 + 0.5
        is_kept = is_inside.all(-1, keepdims=True)
        scales, biases = np.where(is_kept, old[0], scales), np.where(is_kept, old[1], biases)
    if isinstance(guide, Calibration) and not storage.is_symmetric:
        codes = np.rint(_steps(groups, scales, biases)).clip(0, top)
        scales, biases = _refitted(groups, codes, scales, biases, guide.moments)
    stored = _as_stored(scales, storage)
    scales, biases = stored, _as_stored(biases + (scales - stored) * ((top + 1) / 2), storage)
    if isinstance(guide, Calibration):
        found = _with_feedback(groups, scales, biases, top, guide.feedback)
    else:
        offset = guide.random(groups.shape, np.float32) if guide else 0.5
        found = np.floor(_steps(groups, scales, biases) + offset).clip(0, top).astype(np.uint8)
    grid = {"scales": scales[..., 0], "biases": biases[..., 0]}
    arrays = {key: mx.array(x).astype(storage.dtype) for key, x in grid.items()}
    return Matrix({"weight": pack(found.reshape(weights.shape), storage.bits), **arrays}, storage)


def _new_grid(weights: mx.array, storage: Storage) -> tuple[Floats, Floats]:
    """Give the scale and the bias that span each group."""
    if storage.is_symmetric:
        middle = 2 ** (storage.bits - 1)
        largest = weights.reshape(len(weights), -1, storage.group_size).abs().max(-1)
        scales = _as_stored(floats(largest / (middle - 1))[..., None], storage)
        return scales, -middle * scales
    grid = mx.quantize(weights, **storage.settings)
    return floats(grid[1])[..., None], floats(grid[2])[..., None]


def _as_stored(values: Floats, storage: Storage) -> Floats:
    return floats(mx.array(values).astype(storage.dtype))


def _steps(groups: Floats, scales: Floats, biases: Floats) -> Floats:
    """Give each weight's place on its grid."""
    return (groups - biases) * _inverse(scales)


def _inverse(scales: Floats) -> Floats:
    inverse: Floats = np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)
    return inverse


def _refitted(
    groups: Floats, codes: Floats, scales: Floats, biases: Floats, moments: Floats
) -> tuple[Floats, Floats]:
    """Give the scales and biases with which ``codes`` come closest to each row's output."""
    rows, count, size = groups.shape
    error = (groups - scales * codes - biases).reshape(rows, -1)
    pull = (error @ moments).reshape(groups.shape)
    means = codes.mean(-1, keepdims=True)
    codes = codes - means  # Or else a change of the scale would be nearly one of the bias.
    columns = np.ascontiguousarray(codes.transpose(1, 2, 0))
    blocks = moments.reshape(count, size, count, size)
    summed = blocks.sum(-1)
    normal = np.empty((2 * count, 2 * count, rows), np.float32)
    normal[count:, count:] = summed.sum(1)[..., None]
    for i, own in enumerate(columns):
        normal[i, count:] = normal[count:, i] = summed[i].T @ own
        for j in range(i, count):
            normal[i, j] = normal[j, i] = np.einsum("cr,cr->r", blocks[j, :, i] @ own, columns[j])
    system = normal.transpose(2, 0, 1).copy()
    system += _DAMPING * np.eye(2 * count, dtype=np.float32)  # A group's codes may all be equal.
    wanted = np.concatenate([np.einsum("rgi,rgi->rg", pull, codes), pull.sum(-1)], axis=1)
    change = np.linalg.solve(system, wanted[..., None]).astype(np.float32)
    return scales + change[:, :count], biases + change[:, count:] - change[:, :count] * means


def _with_feedback(
    groups: Floats, scales: Floats, biases: Floats, top: int, feedback: Floats
) -> Codes:
    """Round column by column. Each is a row of memory here."""
    size = groups.shape[-1]
    weights = np.ascontiguousarray(groups.reshape(len(groups), -1).T)
    scales, biases = (np.ascontiguousarray(x[..., 0].T) for x in (scales, biases))
    inverses, errors = _inverse(scales), np.empty_like(weights)
    codes = np.empty(weights.shape, np.uint8)
    for span in spans(len(weights), _COLUMNS_AT_ONCE):
        start, group = span.start, span.start // size
        offsets = weights[span] - biases[group]
        wanted = offsets + feedback[span, :start] @ errors[:start]
        for i, j in enumerate(range(start, span.stop)):
            place = (wanted[i] + feedback[j, start:j] @ errors[start:j]) * inverses[group]
            codes[j] = code = np.minimum(np.maximum(np.rint(place), 0), top)
            errors[j] = offsets[i] - code * scales[group]
    return np.ascontiguousarray(codes.T)


def _to_small_floats(
    weights: mx.array, storage: Storage, chance: np.random.Generator | None, base: Matrix | None
) -> Matrix:
    """Round to a mode such as mxfp4, whose codes are tiny floats and whose scales are coarse."""
    levels, codes, factors = _tables(storage)
    groups = floats(weights).reshape(len(weights), -1, storage.group_size)
    scales = np.array(mx.quantize(weights, **storage.settings)[1])
    if base:
        old = np.array(base.arrays["scales"])
        reach = levels[-1] + (levels[-1] - levels[-2]) / 2
        scales = np.where(np.abs(groups).max(-1) <= reach * factors[old], old, scales)
    places = np.interp(groups * _inverse(factors[scales])[..., None], levels, range(len(levels)))
    places += chance.random(groups.shape) if chance else 0.5
    found = codes.take(places.astype(np.intp), mode="clip").reshape(weights.shape)
    return Matrix({"weight": pack(found, storage.bits), "scales": mx.array(scales)}, storage)


@cache
def _tables(storage: Storage) -> tuple[Floats, Codes, Floats]:
    """Ask MLX for the values of a mode's codes in order, for those codes, and for each scale."""

    def decoded(codes: Codes, scales: Codes) -> Floats:
        rows = np.repeat(codes[:, None], storage.group_size, axis=1)
        arrays = {"weight": pack(rows, storage.bits), "scales": mx.array(scales[:, None])}
        return floats(Matrix(arrays, storage).values())[:, 0]

    every = np.arange(256).astype(np.uint8)
    unit = 0x38 if storage.mode == "nvfp4" else 127  # 1 in E4M3, and in E8M0.
    # The codes of 8 bits that end in seven ones are not numbers.
    codes = every[: 2**storage.bits][every[: 2**storage.bits] % 128 != 127]
    levels, firsts = np.unique(decoded(codes, np.full_like(codes, unit)), return_index=True)
    one = codes[firsts][levels == 1]
    return levels, codes[firsts], decoded(np.repeat(one, 256), every)
