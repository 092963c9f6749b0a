"""The one graph node that stands for a sequence of calls, and its rule for each transform.

Note [One node]
However many calls there are, MLX sees one ``mx.custom_function``. Its backward pass replays them
last first, and each waits for all gradients of the one before, so one call's activations are alive
at a time. Every input of a replay waits for that barrier, which also keeps ``mx.compile`` from
merging the replay with the first run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from .._mlx.handles import node_id
from .._mlx.nodes import Arrays, Axes, Demand, Node, Tangents, custom, own_node, pull_back, zeros
from .._mlx.order import after, barrier, gradient_barrier
from ..precision import add, cast, float64_safe, is_float, multiply, stop_gradient, widen


class Call(NamedTuple):
    """A pure function, its inputs, and its outputs as computed with those inputs cut off."""

    fn: Node
    inputs: Arrays
    outputs: Arrays
    slopes: Sequence[int] = ()
    """The inputs whose gradients are known, and follow as further inputs. See Note [Slopes]."""
    pull_back: Callable[..., Arrays] = pull_back


class _Step(NamedTuple):
    """A call whose arrays are positions in the node's list: all inputs, then all outputs."""

    fn: Node
    reads: list[int]
    writes: range
    slopes: Sequence[int] = ()
    pull_back: Callable[..., Arrays] = pull_back


def connect(calls: Sequence[Call], keep_between: bool = True) -> Arrays:
    """Give the outputs of ``calls``, in order, as differentiable functions of their inputs.

    A call may read outputs of earlier calls, but nothing computed from them in between. Without
    ``keep_between``, the backward pass first computes those outputs again.
    """
    outputs = [output for call in calls for output in call.outputs]
    inputs: dict[int, mx.array] = {}
    made: set[int] = set()
    for call in calls:
        inputs.update((node, x) for x in call.inputs if (node := node_id(x)) not in made)
        made.update(map(node_id, call.outputs))
    positions = {node: position for position, node in enumerate(inputs)}
    steps, start = [], len(inputs)
    for call in calls:
        writes = range(start, start + len(call.outputs))
        reads = [positions[node_id(x)] for x in call.inputs]
        steps.append(_Step(call.fn, reads, writes, call.slopes, call.pull_back))
        positions.update(zip(map(node_id, call.outputs), writes, strict=True))
        start = writes.stop
    sequence = _Sequence(steps, len(inputs), keep_between)
    return sequence.attach([*inputs.values(), *outputs]) if outputs else []


class _Sequence:
    """The node that stands for a sequence of steps, and its rule for each transform."""

    def __init__(self, steps: list[_Step], input_count: int, keep_between: bool) -> None:
        self._steps, self._keep_between = steps, keep_between
        self._input_count = input_count
        self._demand = Demand()

    def attach(self, arrays: Arrays) -> Arrays:
        count = self._input_count
        arrays = [x if is_float(x) else stop_gradient(x) for x in arrays]
        outputs = custom(lambda xs: xs[count:], self._vjp, self._jvp, self._vmap)(arrays)
        return self._watch_demand(arrays, outputs)

    def _watch_demand(self, arrays: Arrays, outputs: Arrays) -> Arrays:
        read = sorted({p for step in self._steps for p in step.reads if is_float(arrays[p])})
        by_position = dict(enumerate(outputs, self._input_count))
        return self._demand.watch({p: arrays[p] for p in read}, by_position)

    def _vjp(self, arrays: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        count = self._input_count
        if len(self._steps) > 1 and self._keep_between:
            # Later steps read these, and a second derivative goes through.
            outputs = self._watch_demand(arrays, outputs)
        arrays = arrays[:count] + outputs
        wanted = self._demand.take_wanted()
        for step in self._steps:
            if not wanted.isdisjoint(step.reads):
                wanted.update(step.writes)
        sums = {position: cotangents[position - count] for position in sorted(self._demand.live)}
        barriers = [barrier([outputs[0 if self._keep_between else -1], *sums.values()])]
        for step in () if self._keep_between else self._steps[:-1]:
            remade = step.fn([after(arrays[p], barriers[0]) for p in step.reads])
            arrays[step.writes.start : step.writes.stop] = remade
        for step in reversed(self._steps):
            if updated := _step_back(step, arrays, wanted, sums, barriers[-1]):
                made = [arrays[p] for p in step.writes]
                barriers.append(gradient_barrier(updated, made, len(self._steps) > 1))
        done = barrier(barriers)  # See Note [Shallow walks].
        # The outputs' sums go on into the first run's graph. See Note [Stand-ins].
        return [
            after(cast(sums[p], x.dtype), done) if p in sums else zeros(x)
            for p, x in enumerate(arrays)
        ]

    def _jvp(self, arrays: Arrays, tangents: Tangents) -> Arrays:
        for step in self._steps:
            moving = {k: t for k, p in enumerate(step.reads) if (t := tangents[p]) is not None}
            if not moving or not step.writes:
                continue
            inputs = [arrays[p] for p in step.reads]
            outputs, pushed = _push_forward(step.fn, inputs, moving)
            for p, output, tangent in zip(step.writes, outputs, pushed, strict=True):
                unseen = tangents[p]
                arrays[p], tangents[p] = output, tangent if unseen is None else add(tangent, unseen)
        pairs = list(zip(arrays, tangents, strict=True))[self._input_count :]
        return [zeros(x) if tangent is None else tangent for x, tangent in pairs]

    def _vmap(self, arrays: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        steps = list(self._steps)
        for i, step in enumerate(self._steps):
            in_axes = tuple(axes[p] for p in step.reads)
            if all(axis is None for axis in in_axes):
                continue
            steps[i] = _Step(partial(_batched, step.fn, in_axes), step.reads, step.writes)
            for p in step.writes:
                arrays[p], axes[p] = _batch_first(arrays[p], axes[p], size), 0
        batched = _Sequence(steps, self._input_count, self._keep_between)
        return batched.attach(arrays), axes[self._input_count :]


def _step_back(
    step: _Step, arrays: Arrays, wanted: set[int], sums: dict[int, mx.array], wait_for: mx.array
) -> Arrays:
    """Replay one step after ``wait_for``, add its gradients to ``sums``, and list what to await."""
    cotangents = {k: sums[p] for k, p in enumerate(step.writes) if p in sums}
    targets = [k for k, p in enumerate(step.reads) if p in wanted]
    if not cotangents or not targets:
        return []
    inputs = [after(arrays[p], wait_for) for p in step.reads]
    if are_known := set(targets) <= set(step.slopes):
        gradients = _scale_slopes(step, inputs, targets, cotangents[0])
    else:
        gradients = step.pull_back(step.fn, inputs, targets, cotangents)
    for k, gradient in zip(targets, gradients, strict=True):
        p = step.reads[k]
        sums[p] = add(widen(sums[p]), gradient) if p in sums else gradient
    # Known gradients are scaled as late as can be, so that several backward passes share them.
    return [] if are_known else [sums[step.reads[k]] for k in targets]


def _scale_slopes(step: _Step, inputs: Arrays, targets: list[int], cotangent: mx.array) -> Arrays:
    """Use the known gradients. They are the outputs of a replay, for a second derivative's sake."""
    known = dict(zip(step.slopes, inputs[-len(step.slopes) :], strict=True))
    gradient = partial(pull_back, step.fn, targets=targets, cotangents={0: mx.array(1.0)})
    slopes = connect([Call(gradient, inputs, [own_node(known[k]) for k in targets])])
    return [multiply(slope, cotangent) for slope in slopes]


def _push_forward(fn: Node, inputs: Arrays, tangents: dict[int, mx.array]) -> tuple[Arrays, Arrays]:
    def of_moving(*moving: mx.array) -> Arrays:
        replaced = dict(zip(tangents, moving, strict=True))
        return fn([replaced.get(k, x) for k, x in enumerate(inputs)])

    return mx.jvp(of_moving, [inputs[k] for k in tangents], list(tangents.values()))


def _batched(fn: Node, axes: tuple[Any, ...], inputs: Arrays) -> Arrays:
    in_axes = axes if len(axes) > 1 else axes[0]
    outputs: Arrays = mx.vmap(lambda *arrays: fn(list(arrays)), in_axes)(*inputs)
    return outputs


@float64_safe
def _batch_first(array: mx.array, axis: int | None, size: int) -> mx.array:
    if axis is None:
        return mx.broadcast_to(array, (size, *array.shape))
    return mx.moveaxis(array, axis, 0)
