"""The engine: connects recorded calls to MLX's transforms, which then recompute them.

However many calls there are, MLX sees one node. Its backward pass replays them one at a time,
last first, and each waits for all gradients of the one before, so one call's activations are
alive at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx

from ..handles import node_id
from ..precision import is_float, widen
from .nodes import (
    Arrays,
    Axes,
    Tangents,
    after,
    custom,
    finished,
    first,
    pull_back,
    released,
    zeros,
)
from .recording import Recording, repoint


class Call(NamedTuple):
    """A pure function, its inputs, and its outputs as computed with those inputs cut off."""

    fn: Callable[[Arrays], Arrays]
    inputs: Arrays
    outputs: Arrays


class _Step(NamedTuple):
    """A call whose arrays are positions in the tape's list: all inputs, then all outputs."""

    fn: Callable[[Arrays], Arrays]
    reads: list[int]
    writes: range


def connect(calls: Sequence[Call]) -> Arrays:
    """Give the outputs of ``calls``, in order, as differentiable functions of their inputs.

    A call may read outputs of earlier calls, but nothing computed from them in between.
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
        steps.append(_Step(call.fn, [positions[node_id(x)] for x in call.inputs], writes))
        positions.update(zip(map(node_id, call.outputs), writes, strict=True))
        start = writes.stop
    return _Tape(steps, len(inputs)).attach([*inputs.values(), *outputs]) if outputs else []


def connect_handles(calls: Sequence[Call], handles: Arrays) -> None:
    """Connect ``calls``, and point those ``handles`` that hold an output at its connected form."""
    cut = (node_id(output) for call in calls for output in call.outputs)
    repoint(handles, dict(zip(cut, connect(calls), strict=True)))


@contextmanager
def in_sequence(params: Any = None) -> Iterator[Callable[..., Any]]:
    """Yield ``run(fn, *args)``, whose calls are evaluated and recomputed one at a time.

    Inside the block, results may only be passed to later calls. They are ordinary arrays after it.
    """
    calls: list[Call] = []
    handles: dict[int, mx.array] = {}

    def run(fn: Callable[..., Any], *args: Any) -> Any:
        recording = Recording(fn, args, {}, params)
        result, touched = recording.run(token=released(calls[-1].outputs) if calls else None)
        calls.append(Call(recording.replay, recording.inputs, recording.outputs))
        handles.update(zip(map(id, touched), touched, strict=True))
        return result

    try:
        yield run
    finally:
        connect_handles(calls, list(handles.values()))


class _Demand:
    """Which arrays a backward pass really concerns. MLX does not tell a custom function.

    Differentiating more would waste time, raise on operations without a gradient, and let a zero
    cotangent turn an infinite slope into NaN. So each output gets a node that notes when a
    cotangent arrives, and behind it each input gets a probe, which MLX differentiates only if
    that input needs a gradient. MLX visits both before the tape's own node.
    """

    def __init__(self) -> None:
        self.live: set[int] = set()
        self.wanted: set[int] | None = None

    def note_live(self, position: int) -> None:
        self.live.add(position)
        self.wanted = set()

    def note_wanted(self, position: int) -> None:
        if self.wanted is None:
            raise RuntimeError(
                "[remat] This MLX version differentiates in an unknown order. "
                "Upgrade mlx_nn_utils, or install an earlier MLX."
            )
        self.wanted.add(position)

    def take_wanted(self) -> set[int]:
        wanted, self.wanted = self.wanted, None
        return wanted or set()


class _Tape:
    """The node that stands for a sequence of steps, and its rule for each transform."""

    def __init__(self, steps: list[_Step], input_count: int) -> None:
        self._steps = steps
        self._input_count = input_count
        self._demand = _Demand()

    def attach(self, arrays: Arrays) -> Arrays:
        count = self._input_count
        arrays = [x if is_float(x) else mx.stop_gradient(x) for x in arrays]
        outputs = custom(lambda xs: xs[count:], self._vjp, self._jvp, self._vmap)(arrays)
        return self._reporting(arrays, outputs)

    def _reporting(self, arrays: Arrays, outputs: Arrays) -> Arrays:
        """Wrap the node's outputs, so that a backward pass through them tells its demand."""
        demand, zero = self._demand, mx.array(0.0)
        read = sorted({p for step in self._steps for p in step.reads if is_float(arrays[p])})
        probes = [first(partial(demand.note_wanted, p))([zero, arrays[p]])[0] for p in read]
        probed = first()([zero, *probes])[0]
        return [
            first(partial(demand.note_live, position))([output, probed])[0]
            for position, output in enumerate(outputs, self._input_count)
        ]

    def _vjp(self, arrays: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
        count = self._input_count
        if len(self._steps) > 1:  # Later steps read these, and a second derivative goes through.
            outputs = self._reporting(arrays, outputs)
        arrays = arrays[:count] + outputs
        wanted = self._demand.take_wanted()
        for step in self._steps:
            if not wanted.isdisjoint(step.reads):
                wanted.update(step.writes)
        sums = {position: cotangents[position - count] for position in sorted(self._demand.live)}
        tokens = [finished([outputs[0], *sums.values()])]
        for step in reversed(self._steps):
            if updated := _step_back(step, arrays, wanted, sums, tokens[-1]):
                tokens.append(self._token(updated, [arrays[p] for p in step.writes]))
        # Listing every token, first to last, keeps MLX's recursive graph walks shallow.
        done = finished(tokens)
        # The outputs' sums go on into the first run's graph, to arrays that no snapshot found.
        return [
            after(sums[p].astype(x.dtype), done) if p in sums else zeros(x)
            for p, x in enumerate(arrays)
        ]

    def _token(self, gradients: Arrays, outputs: Arrays) -> mx.array:
        """Wait for a step's gradients. Ordering them costs time, so it is for large blocks."""
        if len(gradients) > 3 and sum(output.nbytes for output in outputs) >= 2**19:
            return released(gradients, parts=16)
        return released(gradients) if len(self._steps) > 1 else finished(gradients)

    def _jvp(self, arrays: Arrays, tangents: Tangents) -> Arrays:
        for step in self._steps:
            moving = {k: t for k, p in enumerate(step.reads) if (t := tangents[p]) is not None}
            if not moving or not step.writes:
                continue
            inputs = [arrays[p] for p in step.reads]
            outputs, pushed = _push_forward(step.fn, inputs, moving)
            for p, output, tangent in zip(step.writes, outputs, pushed, strict=True):
                unseen = tangents[p]
                arrays[p], tangents[p] = output, tangent if unseen is None else tangent + unseen
        pairs = list(zip(arrays, tangents, strict=True))[self._input_count :]
        return [zeros(x) if tangent is None else tangent for x, tangent in pairs]

    def _vmap(self, arrays: Arrays, axes: Axes) -> tuple[Arrays, Axes]:
        size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
        steps = list(self._steps)
        for i, step in enumerate(self._steps):
            in_axes = tuple(axes[p] for p in step.reads)
            if all(axis is None for axis in in_axes):
                continue
            steps[i] = step._replace(fn=partial(_batched, step.fn, in_axes))
            for p in step.writes:
                arrays[p], axes[p] = _batch_first(arrays[p], axes[p], size), 0
        return _Tape(steps, self._input_count).attach(arrays), axes[self._input_count :]


def _step_back(
    step: _Step, arrays: Arrays, wanted: set[int], sums: dict[int, mx.array], token: mx.array
) -> Arrays:
    """Replay one step after ``token``, add its gradients to ``sums``, and list those changed."""
    cotangents = {k: sums[p] for k, p in enumerate(step.writes) if p in sums}
    targets = [k for k, p in enumerate(step.reads) if p in wanted]
    if not cotangents or not targets:
        return []
    inputs = [after(arrays[p], token) for p in step.reads]
    for k, gradient in zip(targets, pull_back(step.fn, inputs, targets, cotangents), strict=True):
        p = step.reads[k]
        sums[p] = widen(sums[p]) + gradient if p in sums else gradient
    return [sums[step.reads[k]] for k in targets]


def _push_forward(
    fn: Callable[[Arrays], Arrays], inputs: Arrays, tangents: dict[int, mx.array]
) -> tuple[Arrays, Arrays]:
    def of_moving(*moving: mx.array) -> Arrays:
        replaced = dict(zip(tangents, moving, strict=True))
        return fn([replaced.get(k, x) for k, x in enumerate(inputs)])

    return mx.jvp(of_moving, [inputs[k] for k in tangents], list(tangents.values()))


def _batched(fn: Callable[[Arrays], Arrays], axes: tuple[Any, ...], inputs: Arrays) -> Arrays:
    in_axes = axes if len(axes) > 1 else axes[0]
    outputs: Arrays = mx.vmap(lambda *arrays: fn(list(arrays)), in_axes)(*inputs)
    return outputs


def _batch_first(array: mx.array, axis: int | None, size: int) -> mx.array:
    if axis is None:
        return mx.broadcast_to(array, (size, *array.shape))
    return mx.moveaxis(array, axis, 0)
