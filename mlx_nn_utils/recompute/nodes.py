"""Graph nodes that compute nothing, but order the evaluation or report on differentiation.

MLX's peak memory is set by the order in which it evaluates the graph. ``mx.depends`` could order
it, but has no rule for ``jvp`` or ``vmap``, and makes all its outputs need a gradient if one does.
"""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import mlx.core as mx

from ..precision import is_float

Arrays = list[mx.array]
Tangents = list[mx.array | None]
Axes = list[int | None]


def custom(
    forward: Callable[[Arrays], Arrays],
    vjp: Callable[[Arrays, Arrays, Arrays], Arrays],
    jvp: Callable[[Arrays, Tangents], Arrays],
    vmap: Callable[[Arrays, Axes], tuple[Arrays, Axes]],
) -> Callable[[Arrays], Arrays]:
    """Make an ``mx.custom_function`` from a list of arrays to a list of arrays."""
    node: Any = mx.custom_function(forward)
    node.vjp(vjp)
    node.jvp(jvp)
    node.vmap(vmap)
    made: Callable[[Arrays], Arrays] = node
    return made


def zeros(like: mx.array) -> mx.array:
    """Make zeros that take no memory and, being negative, change no bit when added."""
    return mx.broadcast_to(mx.array(-0.0).astype(like.dtype), like.shape)


def first(
    on_backward: Callable[[], None] = lambda: None,
    vmap: Callable[[Arrays, Axes], tuple[Arrays, Axes]] = lambda xs, axes: (xs[:1], axes[:1]),
) -> Callable[[Arrays], Arrays]:
    """Make a node that returns its first input once all are evaluated.

    It calls ``on_backward`` when a gradient passes through it.
    """

    def vjp(inputs: Arrays, cotangents: Arrays, _: Arrays) -> Arrays:
        on_backward()
        return [cotangents[0], *map(zeros, inputs[1:])]

    return custom(_head, vjp, _head_tangent, vmap)


def _head(inputs: Arrays) -> Arrays:
    return inputs[:1]


def _head_tangent(inputs: Arrays, tangents: Tangents) -> Arrays:
    return [zeros(inputs[0]) if tangents[0] is None else tangents[0]]


_wait: Callable[[Arrays], Arrays] = first(vmap=lambda xs, axes: (_wait(xs), axes[:1]))


def finished(arrays: Iterable[mx.array]) -> mx.array:
    """Make a token: a scalar that is evaluated after ``arrays``, and needs no gradient."""
    return _wait([mx.array(0.0), *map(mx.stop_gradient, arrays)])[0]


def released(arrays: Sequence[mx.array], parts: int = 1) -> mx.array:
    """Make a token like :func:`finished`, by which the memory that made ``arrays`` is free too.

    MLX evaluates each array as late as it can, so weight gradients come last, and what they read
    stays alive until then. But it looks at only 20 inputs at a time, and evaluates those further
    back sooner. So idle operations between ``parts`` of the arrays make it finish the last part
    first. The CPU backend also allocates for up to 110 operations before it waits for the first
    to run; idle ones fill that queue, where the next buffers would.
    """
    on_cpu = mx.default_device() == mx.cpu
    inputs = [mx.array(0.0), *_idle(110 if on_cpu else 0)]
    width = math.ceil(len(arrays) / parts)
    for i, array in enumerate(arrays):
        if i and i % width == 0:
            inputs += _idle(40 if on_cpu else 20)
        inputs.append(mx.stop_gradient(array))
    return _wait(inputs)[0]


def _idle(count: int) -> Arrays:
    # No scalar: compiling merges those, and then takes the square of their uses.
    source = [mx.array([0.0])]
    return [mx.depends(source, [])[0] for _ in range(count)]


def after(array: mx.array, token: mx.array) -> mx.array:
    """Give ``array``, but hold back whatever uses it until ``token`` is evaluated."""
    return _wait([array, token])[0]


def watched(array: mx.array) -> tuple[mx.array, Callable[[], object | None]]:
    """Cut ``array`` off from gradients, if it is floating-point, and watch for its use.

    Returns:
        The stand-in, and a weak reference that dies with the last graph that uses it.
    """

    def witness() -> None:
        """Live as long as the node."""

    cut = mx.stop_gradient(array) if is_float(array) else array
    return first(witness)([cut])[0], weakref.ref(witness)


def pull_back(
    fn: Callable[[Arrays], Arrays],
    inputs: Arrays,
    targets: Sequence[int],
    cotangents: dict[int, mx.array],
) -> Arrays:
    """Differentiate some outputs of ``fn`` with respect to some of its inputs.

    ``mx.vjp`` takes no such choice, and miscounts outputs that repeat or end in a stop_gradient.

    Args:
        fn: The function.
        inputs: Its argument.
        targets: The positions of the inputs to give gradients for, ascending.
        cotangents: The cotangent for the position of each output that has one.
    """

    def seeds(outputs: Arrays, *_: Arrays) -> Arrays:
        return [c.astype(y.dtype) for c, y in zip(cotangents.values(), outputs, strict=True)]

    def total(*arrays: mx.array) -> Any:
        outputs = fn(list(arrays))
        seeded: Any = mx.custom_function(lambda _: mx.array(0.0))
        seeded.vjp(seeds)
        return seeded([outputs[position] for position in cotangents])

    gradients = mx.grad(total, argnums=list(targets))(*inputs)
    return [gradients] if len(targets) == 1 else list(gradients)
