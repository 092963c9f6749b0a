"""A sum of calls whose gradient is taken along with its value, so that nothing is run twice.

Note [Slopes]
All terms of a sum get the same cotangent. So each term's gradient for a cotangent of 1 can be taken
while its activations exist, and added up at once; the backward pass only scales the result. Any
other demand, such as a second derivative, replays the terms as usual.
"""

from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from .._mlx.handles import node_id
from .._mlx.nodes import Arrays, Node, pull_back
from .._mlx.order import after, barrier, memory_barrier
from .._mlx.tracing import gradient_may_follow, is_traced
from ..modules.slots import own_arrays
from ..precision import add, is_float, stop_gradient, wide_total, widen
from ..state.entries import modules_among
from .region import Region, innermost
from .rules import Call, connect


def sum_with_slopes(calls: Sequence[Call], first: Region, x: mx.array) -> mx.array | None:
    """Add up the one output of each call; or give None if no gradient would be spared a replay.

    Args:
        calls: The terms.
        first: The region of the first term.
        x: Its main input.
    """
    layouts = {(len(call.outputs), *[x.dtype for x in call.inputs]) for call in calls}
    are_alike = len(layouts) == 1 and len(calls[0].outputs) == 1
    targets = _targets(first, x) if are_alike else []
    if not targets:
        return None
    inputs = {node_id(x): x for call in calls for x in call.inputs}
    positions = {node: position for position, node in enumerate(inputs)}
    terms = [(call.fn, [positions[node_id(x)] for x in call.inputs]) for call in calls]
    try:
        value, slopes = _value_and_slopes(terms, list(inputs.values()), targets)
    except (ValueError, RuntimeError):  # An operation has no gradient, and may need none.
        return None
    arrays = [*inputs.values(), *slopes.values()]
    return connect([Call(partial(_sum_again, terms), arrays, [value], list(slopes))])[0]


def _targets(first: Region, x: mx.array) -> list[int]:
    """Choose the inputs to take slopes for; none, if they are likely to be wasted."""
    # A region's first run has no gradient, and its replay needs no value. The range of float16 is
    # too narrow to scale a gradient afterwards.
    if innermost.get() is not None or any(a.dtype == mx.float16 for a in first.inputs):
        return []
    held = [pair for m in modules_among(first.snapshot.entries) for pair in own_arrays(m)]
    weights = {node_id(array) for array, _ in held}
    frozen = weights - {node_id(array) for array, is_trainable in held if is_trainable}
    targets = {
        k: a
        for k, a in enumerate(first.inputs)
        if is_float(a) and is_traced(a) and node_id(a) not in frozen
    }
    # Nothing tells whether another matrix needs its gradient, which may be costly.
    if any(a.ndim > 1 and node_id(a) not in {*weights, node_id(x)} for a in targets.values()):
        return []
    simple = [a for a in first.inputs if not is_float(a) or node_id(a) in weights]
    return list(targets) if any(gradient_may_follow(a, simple) for a in targets.values()) else []


def _value_and_slopes(
    terms: list[tuple[Node, list[int]]], arrays: Arrays, targets: list[int]
) -> tuple[mx.array, dict[int, mx.array]]:
    values: Arrays = []
    slopes: dict[int, mx.array] = {}
    barriers = [barrier(arrays)]
    for fn, reads in terms:
        inputs = [after(stop_gradient(arrays[p]), barriers[-1]) for p in reads]
        gradients = pull_back(partial(_noting, fn, values), inputs, targets, {0: mx.array(1.0)})
        places = [reads[k] for k in targets]
        for p, gradient in zip(places, gradients, strict=True):
            slopes[p] = add(widen(slopes[p]), gradient) if p in slopes else gradient
        barriers.append(memory_barrier([values[-1], *[slopes[p] for p in places]]))
    return after(wide_total(values), barrier(barriers)), slopes  # See Note [Shallow walks].


def _noting(fn: Node, values: Arrays, inputs: Arrays) -> Arrays:
    outputs = fn(inputs)
    values += outputs
    return outputs


def _sum_again(terms: list[tuple[Node, list[int]]], arrays: Arrays) -> Arrays:
    calls: list[Call] = []
    for fn, reads in terms:
        inputs = [arrays[p] for p in reads]
        wait_for = memory_barrier(calls[-1].outputs if calls else inputs)
        calls.append(Call(fn, inputs, fn([after(stop_gradient(x), wait_for) for x in inputs])))
    return [wide_total(connect(calls))]
