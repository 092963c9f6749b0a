"""Moving an array between replicated and sharded layouts."""

from typing import Any

import mlx.core as mx

from ..precision import float64_safe
from .streams import communication_stream


def mark_sharding(
    x: mx.array,
    axis: int | None,
    *,
    source: int | None = None,
    group: mx.distributed.Group | None = None,
) -> mx.array:
    """Move ``x`` from the layout ``source`` to the layout ``axis``, differentiably.

    A layout is the axis along which each rank holds an equal part, or None if every rank holds
    the whole. Arrays carry no layout, so this really slices or gathers. A gradient has the layout
    of its array: that of a replicated array is whole, and the same on every rank.

    Args:
        x: This rank's array.
        axis: The layout to move to.
        source: The layout that ``x`` has.
        group: The ranks; all of them by default.

    Example:
        >>> mark_sharding(mx.ones((4, 2)), 0).shape  # one process holds everything
        (4, 2)
    """
    if not isinstance(x, mx.array):
        raise TypeError(f"[mark_sharding] x must be an MLX array, but is {type(x).__name__}.")
    axis, source = _normalised(axis, x, "axis"), _normalised(source, x, "source")
    group = mx.distributed.init() if group is None else group
    if group.size() == 1 or axis == source:
        return x
    if axis is not None and x.shape[axis] % group.size():
        raise ValueError(
            f"[mark_sharding] Axis {axis} of the shape {x.shape} does not divide among "
            f"{group.size()} ranks. Pad it to a multiple of {group.size()}."
        )
    x = x if source is None else _move(x, source, group, gather=True)
    return x if axis is None else _move(x, axis, group, gather=False)


def _normalised(axis: int | None, x: mx.array, name: str) -> int | None:
    if axis is None:
        return None
    if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"[mark_sharding] {name}={axis!r} is no axis of the shape {x.shape}.")
    return axis % x.ndim


@float64_safe
def _move(x: mx.array, axis: int, group: mx.distributed.Group, gather: bool) -> mx.array:
    """Gather or slice along ``axis``. Each is the other's gradient."""

    def forward(x: mx.array) -> mx.array:
        if gather:
            part, stream = mx.moveaxis(x, axis, 0), communication_stream()
            whole = mx.distributed.all_gather(part, group=group, stream=stream)
            return mx.moveaxis(whole, 0, axis)
        return mx.split(x, group.size(), axis)[group.rank()]

    @float64_safe
    def batched(x: mx.array, batch_axis: int) -> tuple[mx.array, int]:
        return _move(mx.moveaxis(x, batch_axis, 0), axis + 1, group, gather), 0

    node: Any = mx.custom_function(forward)
    node.vjp(lambda _, cotangent, __: _move(cotangent, axis, group, not gather))
    node.jvp(lambda _, tangent: _move(tangent, axis, group, gather))
    node.vmap(batched)
    moved: mx.array = node(x)
    return moved
