"""Measuring one block of each kind, and the rest of the loss without its blocks."""

import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import unknown_mlx
from .._mlx.limits import memory_limit
from .._mlx.nodes import Arrays, Node
from ..modules.hooks import Level, hooked
from ..modules.ties import Weights
from ..offloading.weights import on_disk
from ..policies import dots_saveable
from ..precision import eval_arrays, float64_safe, is_float
from ..state.boundary import Opaque
from ..state.snapshot import snapshot_of_call
from .calls import RecordedCall, Recorder, link_weights, stand_in
from .costs import BlockCost, Costs, Option
from .strategies import KEEP, MATMULS, RECOMPUTE, STREAM, Hooks, intercepting

Trace = Callable[[Hooks], tuple[mx.array, list[Weights]]]
"""Gives the unevaluated loss of one micro-batch, and the gradients of each backward pass."""

is_measuring = ContextVar("is_measuring", default=False)
"""A plan serves all batches of one shape, so a loss must not save memory by this one's values."""

_MOST_RUNS, _PATIENCE = 3, 0.3
"""A peak is the median of so many runs, or of those that start within so many seconds."""


class Profiler(Opaque):
    """Takes the costs of a pass.

    Note [Measuring apart]
    No pass is evaluated whole. In the rest of the loss, each block gives a made-up result that is
    cheap, but passes a gradient. One block of each kind runs on made-up input: its forward pass
    shows what it keeps, and its backward pass its peak. A frozen block too runs under a gradient,
    since Metal fuses some attention only outside of one.

    Args:
        model: The model.
        compiler: Makes a function run as the step's own does; None if that is not compiled.

    Attributes:
        peak: The most memory that has been active in a measurement.
    """

    def __init__(self, model: nn.Module, compiler: Callable[[Any], Any] | None) -> None:
        self._model, self._compiler = model, None if on_disk(model) else compiler
        self.peak = 0

    def costs(self, trace: Trace) -> Costs:
        """Measure."""
        recorder = Recorder()
        with _trial(trace):
            trace(lambda _: intercepting(self._model, recorder.record))
        kinds: dict[Hashable, BlockCost] = {}
        blocks = []
        for i, call in enumerate(recorder.calls):
            if (kind := call.kind()) not in kinds:
                kinds[kind] = self._block(call)
            blocks.append(kinds[kind]._replace(name=call.it.name, follows=recorder.follows(i)))
        with _trial(trace):
            return Costs(blocks, *self._rest(trace, [call.it.block for call in recorder.calls]))

    def _rest(self, trace: Trace, blocks: list[nn.Module]) -> tuple[int, int, int]:
        inside = {id(x) for block in blocks for x in trees.leaves(block.trainable_parameters())}
        links = {id(x) for block in blocks for x in link_weights(block)}
        weights = {n: id(x) for n, x in trees.named_leaves(self._model.trainable_parameters())}
        run = self._as_step(partial(trace, lambda _: intercepting(self._model, stand_in)))

        def split() -> tuple[Any, list[list[mx.array]]]:
            loss, passes = run()
            inner = [g for found in passes for name, g in found.items() if weights[name] in links]
            outer = [[g for name, g in p.items() if weights[name] not in inside] for p in passes]
            return [loss, inner], outer

        first, outer = split()
        held, later = self._measured(first)[0], self._measured(outer[0])[1]
        size = sum(g.nbytes for g in outer[0])
        del first, outer
        return max(self._median_peak(lambda: split()[0]), held + later), held + size, size

    def _block(self, call: RecordedCall) -> BlockCost:
        given = enumerate(call.region.inputs)
        inputs = [_made_up(x) if k in call.activations and x.ndim else x for k, x in given]
        seeds = list(map(_made_up, call.region.outputs))
        eval_arrays(inputs, seeds)
        targets = sorted({*call.needed, *call.trainable})
        differentiate = self._as_step(partial(_differentiate, call.region.replay, targets))
        run, size = partial(differentiate, inputs, seeds), sum(y.nbytes for y in seeds)
        peak = self._median_peak(lambda: run()[bool(targets)]) + size
        began = time.perf_counter()
        outputs, gradients = run()
        tracing = 0.0 if self._compiler else time.perf_counter() - began
        held, _, forward = self._measured(outputs)
        weights = sum(inputs[k].nbytes for k in call.trainable)
        if size and not mx.get_active_memory():
            raise unknown_mlx("does not count its memory, so no budget could be kept")
        del outputs, gradients
        kept = sum(inputs[k].nbytes for k in call.needed) or (size if weights else 0)
        options = {STREAM if call.it.stream else KEEP: Option(max(held - size, 0) + kept, 0)}
        if kept and not call.it.stream:
            options[RECOMPUTE] = _option(kept, forward + 2 * tracing)
            calls = [] if on_disk(call.it.block) else _matmul_calls(call)
            matmuls = [self._matmul(*each) for each in calls]
            # The matmuls are timed apart, so by noise they may seem all of the forward pass.
            redone = max(forward - sum(seconds for _, seconds in matmuls), forward / 4)
            if size := sum(nbytes for nbytes, _ in matmuls):
                options[MATMULS] = _option(kept + size, redone + 4 * tracing)
        return BlockCost(call.it.name, options, peak + kept, weights, False)

    def _median_peak(self, run: Callable[[], Any]) -> int:
        """The peak depends on where the CPU's every tenth task falls, so quick runs try several."""
        peaks, deadline = list[int](), time.perf_counter() + _PATIENCE
        while not peaks or (len(peaks) < _MOST_RUNS and time.perf_counter() < deadline):
            mx.eval([-mx.array(1.0) for _ in peaks])
            peaks.append(self._measured(run())[1])
        return sorted(peaks)[len(peaks) // 2]

    def _matmul(self, call: Any, *given: Any) -> tuple[int, float]:
        """Give the bytes and the time of one layer's result."""
        args, kwargs = trees.map_leaves(lambda x: mx.ones_like(x) if is_float(x) else x, given)
        eval_arrays(args, kwargs)
        result = call(*args, **kwargs)
        return result.nbytes, self._measured(result)[2]

    def _as_step(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return self._compiler(fn) if self._compiler else fn

    def _measured(self, arrays: Any) -> tuple[int, int, float]:
        """Evaluate with no memory to spare. Give what stays held, the peak, and the seconds."""
        mx.synchronize()
        self.peak = max(self.peak, mx.get_peak_memory())
        mx.reset_peak_memory()
        resident, began = mx.get_active_memory(), time.perf_counter()
        with memory_limit(1):
            eval_arrays(arrays)
        mx.synchronize()
        held, peak = (max(x - resident, 0) for x in (mx.get_active_memory(), mx.get_peak_memory()))
        return held, peak, time.perf_counter() - began


def _option(kept: int, seconds: float) -> Option:
    return Option(kept, 1 + round(1e6 * seconds))


@contextmanager
def _trial(*roots: Any) -> Iterator[None]:
    before, token = snapshot_of_call(*roots), is_measuring.set(True)
    try:
        yield
    finally:
        is_measuring.reset(token)
        before.restore(generators=True)


@float64_safe
def _made_up(like: mx.array) -> mx.array:
    return mx.random.uniform(shape=like.shape, key=mx.random.key(0)).astype(like.dtype)


def _differentiate(replay: Node, targets: list[int], inputs: Arrays, seeds: Arrays) -> Any:
    def total(chosen: dict[int, mx.array]) -> tuple[mx.array, Arrays]:
        outputs = replay([chosen.get(k, x) for k, x in enumerate(inputs)])
        products = [(y * seed).sum() for y, seed in zip(outputs, seeds, strict=True)]
        return sum(products, chosen[-1]), outputs

    chosen = {-1: mx.array(0.0)} | {k: inputs[k] for k in targets}
    (_, outputs), gradients = mx.value_and_grad(total)(chosen)
    return outputs, gradients


def _matmul_calls(recorded: RecordedCall) -> list[tuple[Any, Any, Any]]:
    calls, it, state = [], recorded.it, recorded.region.snapshot

    def note(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls.append((call, args, kwargs))
        return call(*args, **kwargs)

    layers = [module for module in it.block.modules() if dots_saveable("", module)]
    with state.rewound(state.values), hooked(layers, Level.WATCH, note):
        it.call(*it.args, **it.kwargs)
    return calls
