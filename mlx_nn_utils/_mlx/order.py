"""Ordering MLX's evaluation, which is what sets its peak memory.

Note [Evaluation order]
MLX evaluates each array as late as it can. So weight gradients come last, and what they read stays
alive until then, unless something that comes sooner waits for them. A *barrier* is a scalar that
stands for "these arrays are evaluated". ``mx.depends`` could make one, but has no rule for ``jvp``
or ``vmap``, and makes all its outputs need a gradient if one does.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

from ..precision import stop_gradient
from .handles import overwrite
from .nodes import Arrays, Axes, Tangents, custom, wait_for_first, wait_for_rest, zeros

_SEARCH_WIDTH = 20
"""MLX orders this many inputs of a node at a time, and evaluates those further back sooner."""

_CPU_QUEUE = 110
"""The CPU backend allocates for this many operations before it waits for the first to run."""

_CPU_GAP = 2 * _SEARCH_WIDTH
"""Idle operations between two parts on the CPU, where they also let the queue drain a little."""

_PARTS = 16
_MANY_GRADIENTS = 4
_LARGE_OUTPUT_BYTES = 2**19

_is_paced: ContextVar[bool] = ContextVar("is_paced", default=False)


def after(array: mx.array, wait_for: mx.array) -> mx.array:
    """Give ``array``, but hold back whatever uses it until ``wait_for`` is evaluated.

    Note [Shallow walks]
    ``mx.compile`` and ``mx.grad`` walk a graph by recursion, first input first, and overflow the
    stack some 30,000 operations deep. So the barrier comes first: one that lists a long chain's
    milestones in order has the walk take it a short piece at a time.
    """
    return wait_for_first([wait_for, array])[0]


def barrier(arrays: Iterable[mx.array]) -> mx.array:
    """Make a barrier that is evaluated after ``arrays``, and needs no gradient."""
    return wait_for_rest([mx.array(0.0), *map(stop_gradient, arrays)])[0]


def memory_barrier(arrays: Sequence[mx.array], parts: int = 1) -> mx.array:
    """Make a barrier like :func:`barrier`, by which the memory that made ``arrays`` is free too.

    Idle operations between ``parts`` of the arrays make MLX finish the last part first. On the
    CPU, more of them fill the queue, where the next buffers would.
    """
    on_cpu = mx.default_device() == mx.cpu
    inputs = [mx.array(0.0), *_idle(_CPU_QUEUE if on_cpu else 0)]
    width = math.ceil(len(arrays) / parts)
    for i, array in enumerate(arrays):
        if i and i % width == 0:
            inputs += _idle(_CPU_GAP if on_cpu else _SEARCH_WIDTH)
        inputs.append(stop_gradient(array))
    return wait_for_rest(inputs)[0]


def sources_after(sources: Arrays, x: mx.array) -> Arrays:
    """Give arrays that depend on nothing, such as reads, but have them evaluated only after ``x``.

    MLX searches from the results back. It cannot pass ``x`` before it has found all uses of these
    arrays, and the idle operations make it finish their own graphs first too.
    """
    return mx.depends(sources, [*_idle(_CPU_GAP), memory_barrier([x])]) if sources else []


@contextmanager
def paced() -> Iterator[None]:
    """Build what will be evaluated under a memory limit of 1, which keeps the CPU's queue short."""
    token = _is_paced.set(True)
    try:
        yield
    finally:
        _is_paced.reset(token)


def exclusive_barrier(arrays: Iterable[mx.array]) -> mx.array:
    """Make a barrier like :func:`memory_barrier`, whose work MLX interleaves with no other's."""
    count = _CPU_QUEUE if mx.default_device() == mx.cpu and not _is_paced.get() else _SEARCH_WIDTH
    return wait_for_rest([mx.array(0.0), *_idle(count), *map(stop_gradient, arrays)])[0]


def overflowing_barrier(arrays: Arrays, is_late: bool) -> mx.array:
    """Make a barrier on a CPU stream, which MLX cannot queue until ``arrays`` have their values.

    The stream first waits for them, and then gets more idle operations than its queue takes. Side
    by side, these are evaluated with nothing else between them, but as early as can be. With
    ``is_late`` they form a chain, which MLX evaluates shortly before the barrier's use.
    """
    arrived = mx.depends([mx.array(0.0)], arrays)
    idle = list(arrived)
    for _ in range(_CPU_QUEUE + _CPU_GAP):
        idle += mx.depends(idle[-1:] if is_late else arrived, [])
    last: mx.array = mx.depends([mx.array(0.0)], idle[-1:] if is_late else idle)[0]
    return last


def gradient_barrier(gradients: Arrays, outputs: Arrays, more_follow: bool) -> mx.array:
    """Make a barrier for the ``gradients`` of a call that gave ``outputs``.

    Idle operations cost time, so only a large block has its gradients finished one by one.
    """
    if len(gradients) >= _MANY_GRADIENTS and sum(y.nbytes for y in outputs) >= _LARGE_OUTPUT_BYTES:
        return memory_barrier(gradients, _PARTS)
    return memory_barrier(gradients) if more_follow else barrier(gradients)


def gradients_before(x: mx.array, weights: Arrays, note: Callable[[mx.array], None]) -> Arrays:
    """Give ``weights``, such that their gradients are evaluated before that of ``x``.

    Each backward pass gives ``note`` the barrier of those gradients.
    """

    def vjp(inputs: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        note(wait_for := gradient_barrier(cotangents, inputs[:1], more_follow=False))
        return [after(zeros(inputs[0]), wait_for), *cotangents]

    def jvp(inputs: Arrays, tangents: Tangents) -> Arrays:
        pairs = list(zip(inputs, tangents, strict=True))[1:]
        return [zeros(weight) if tangent is None else tangent for weight, tangent in pairs]

    def vmap(inputs: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        return inputs[1:], axes[1:]

    return custom(lambda inputs: inputs[1:], vjp, jvp, vmap)([x, *weights])


def gradient_within(x: mx.array, barriers: list["weakref.ref[mx.array]"]) -> mx.array:
    """Give ``x``. Its gradient, if it gets one, is taken into the last of ``barriers``.

    Their graphs hold this node, so a strong reference would be a cycle that is never collected.
    """

    def vjp(_: Arrays, cotangents: Arrays, __: Arrays) -> Arrays:
        if barriers and (last := barriers.pop()()) is not None:
            overwrite(last, barrier([last, *cotangents]))
        return cotangents

    def jvp(_: Arrays, tangents: Any) -> Arrays:
        return list(tangents)

    return custom(lambda inputs: inputs, vjp, jvp, lambda inputs, axes: (inputs, axes))([x])[0]


def _idle(count: int) -> Arrays:
    # No scalar: compiling merges those, and then takes the square of their uses.
    source = [mx.array([0.0])]
    return [mx.depends(source, [])[0] for _ in range(count)]
