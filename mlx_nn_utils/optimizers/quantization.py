"""Adam's moments, and what rounding a weight loses, in one byte each. A row is a group.

Note [8-bit state]
The first moment is stored divided by Adam's denominator. That ratio is about as large for all
entries, whatever their gradients, and no rounding of the second moment can make it larger. The
second moment is stored as its eighth root, which spans gradients 4e9 times apart.

Most changes in one step are less than a level, and rounding to the nearest would lose them all. So
each is rounded down after adding a *dither* between 0 and 1, which is right on average. The dither
depends on the step alone, so ranks and resumed runs agree, and no random number is drawn.
"""

import mlx.core as mx

_GOLDEN_RATIO = 2654435769
"""Its fraction in 32 bits, whose multiples spread evenly."""

_TINY = 1e-37


def dither_at(step: mx.array) -> mx.array:
    """Give the dither of a step. It keeps away from 0 and 1, so that a whole level stays whole."""
    turn = step.astype(mx.uint32) * mx.array(_GOLDEN_RATIO, mx.uint32)
    return ((turn >> 20).astype(mx.float32) + 0.5) / 2**12


def quantize_signed(x: mx.array, dither: mx.array) -> tuple[mx.array, mx.array]:
    """Give even levels in int8, and the scale of each group."""
    scale = mx.abs(x).max(-1, keepdims=True)
    return _floor(x / mx.maximum(scale, _TINY) * 127 + dither).astype(mx.int8), scale


def dequantize_signed(levels: mx.array, scale: mx.array) -> mx.array:
    """Undo :func:`quantize_signed`."""
    return levels.astype(mx.float32) / 127 * scale


def quantize_positive(x: mx.array, dither: mx.array) -> tuple[mx.array, mx.array]:
    """Give levels of the fourth root in uint8, and the scale of each group. Only 0 becomes 0."""
    scale = x.max(-1, keepdims=True)
    levels = (mx.sqrt(mx.sqrt(x / mx.maximum(scale, _TINY))) * 255 + dither).astype(mx.int32)
    return mx.maximum(levels, x > 0).astype(mx.uint8), scale


def dequantize_positive(levels: mx.array, scale: mx.array) -> mx.array:
    """Undo :func:`quantize_positive`."""
    return mx.square(mx.square(levels.astype(mx.float32) / 255)) * scale


def split_carry(exact: mx.array, dtype: mx.Dtype, dither: mx.array) -> tuple[mx.array, mx.array]:
    """Round to 16 bits, and give what is lost in 255ths of the gap to the next value.

    No carry reaches half the gap, so one that outlives its weight cannot by itself change the
    weight that was put in its place.
    """
    near = exact.astype(dtype).astype(mx.float32)
    gap = _gap(near, exact > near, dtype)
    carry = _floor(mx.where(gap == 0, 0, (exact - near) / mx.abs(gap)) * 255 + dither)
    turn = (carry > 127).astype(mx.int32) - (carry < -127)
    weight = mx.where(turn == 0, near, near + gap).astype(dtype)
    return weight, (carry - 255 * turn).astype(mx.int8)


def add_carry(weight: mx.array, carry: mx.array) -> mx.array:
    """Undo :func:`split_carry`, in float32."""
    near, share = weight.astype(mx.float32), carry.astype(mx.float32) / 255
    return near + mx.abs(share) * _gap(near, share > 0, weight.dtype)


def _floor(x: mx.array) -> mx.array:
    """Round down to int32. On a CPU, ``mx.floor`` branches on each sign, and is slow."""
    whole = x.astype(mx.int32)
    return whole - (x < whole.astype(mx.float32))


def _gap(near: mx.array, upwards: mx.array, dtype: mx.Dtype) -> mx.array:
    """Give the way to the next value of ``dtype``. The nudge is 0.7 to 1.4 times that."""
    nudge = 0.7 * mx.finfo(dtype).eps
    return (near * mx.where(upwards == (near > 0), 1 + nudge, 1 - nudge)).astype(dtype).astype(
        mx.float32
    ) - near
