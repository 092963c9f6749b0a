"""Measuring one block of each kind, and the rest of the loss without its blocks."""

import time
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.limits import memory_limit
from ..modules.hooks import Level, hooked
from ..modules.parameters import swapped_parameters
from ..modules.ties import Weights
from ..policies import dots_saveable
from ..precision import eval_arrays, float64_safe, is_float
from ..state.boundary import Opaque
from ..state.snapshot import snapshot_of_call
from .calls import Calls, link_weights, stand_in
from .costs import BlockCost, Costs, Option
from .ways import KEEP, PRODUCTS, RECOMPUTE, STREAM, BlockCall, keep

Pass = Callable[[Callable[[BlockCall], Any]], tuple[mx.array, Weights]]
"""Gives the unevaluated loss and gradients, where a function makes the blocks' calls."""

_TRACES = {RECOMPUTE: 2, PRODUCTS: 8}
"""About how many plain traces of a block each way adds, at each step that is not compiled."""


class Surveyor(Opaque):
    """Takes the costs of a pass.

    Note [Measuring apart]
    No pass is evaluated whole. In the rest of the loss, each block gives a made-up result that is
    cheap, but passes a gradient. One block of each kind runs on made-up input: its forward pass
    shows what it keeps, and its backward pass its peak.

    Args:
        model: The model.
        compiler: Makes a function run as the step's own does; None if that is not compiled.

    Attributes:
        peak: The most memory that has been active in a measurement.
    """

    def __init__(self, model: nn.Module, compiler: Callable[[Any], Any] | None) -> None:
        self._model, self._compiler = model, compiler
        self.peak = 0

    def costs(self, gradients: Pass) -> Costs:
        """Measure."""
        calls = Calls()
        with _unchanged(gradients):
            gradients(calls.note)
        kinds: dict[Hashable, BlockCost] = {}
        blocks = []
        work: Counter[int] = Counter()
        for seen in calls.seen:
            if (kind := seen.kind()) not in kinds:
                with _unchanged(seen.call.call, seen.call.args, seen.call.kwargs):
                    kinds[kind] = self._block(seen.call, seen.traced)
            blocks.append(kinds[kind]._replace(name=seen.call.name, follows=seen.follows))
            work[seen.depth] += kinds[kind].work
        blocks = [b._replace(work=work[s.depth]) for b, s in zip(blocks, calls.seen, strict=True)]
        with _unchanged(gradients):
            return Costs(blocks, *self._rest(gradients, [seen.call.block for seen in calls.seen]))

    def _rest(self, gradients: Pass, blocks: list[nn.Module]) -> tuple[int, int]:
        inside = {id(x) for block in blocks for x in trees.leaves(block.trainable_parameters())}
        links = {id(x) for block in blocks for x in link_weights(block)}
        weights = {n: id(x) for n, x in trees.named_leaves(self._model.trainable_parameters())}
        loss, found = self._as_step(partial(gradients, stand_in))()
        inner = [g for name, g in found.items() if weights[name] in links]
        outer = [g for name, g in found.items() if weights[name] not in inside]
        del found
        held, peak = self._in_two_stages(inner, [loss, outer])
        return peak, held + sum(g.nbytes for g in outer)

    def _block(self, it: BlockCall, traced: list[bool]) -> BlockCost:
        leaves = trees.leaves([it.args, it.kwargs])
        leaves = [_made_up(x) if is_float(x) else x for x in leaves]
        eval_arrays([x for x in leaves if isinstance(x, mx.array)])
        args, kwargs = trees.with_leaves([it.args, it.kwargs], leaves)
        it = it._replace(args=args, kwargs=kwargs)
        inputs = sum(x.nbytes for x, is_own in zip(leaves, traced, strict=True) if is_own)
        weights = sum(x.nbytes for x in trees.leaves(it.block.trainable_parameters()))
        run = self._as_step(partial(_differentiate, it, traced))
        outputs, gradients = run()
        size = sum(y.nbytes for y in outputs)
        inputs = inputs or (size if weights else 0)
        held, peak = self._in_two_stages(outputs, gradients)
        del outputs, gradients
        options = {STREAM if it.stream else KEEP: Option(max(held - size, 0) + inputs, 0)}
        if inputs and not it.stream:
            options |= self._recomputing(it, run, inputs)
        return BlockCost(it.name, options, peak + inputs, weights, False)

    def _recomputing(self, it: BlockCall, run: Any, inputs: int) -> dict[str, Option]:
        began = time.perf_counter()
        outputs = run()[0]
        tracing = 0.0 if self._compiler else time.perf_counter() - began
        forward = _time_of(outputs)
        del outputs
        products = [_product(*call) for call in _product_calls(it)]
        size, saved = sum(p[0] for p in products), sum(p[1] for p in products)
        # The products are timed apart, so noise may make them seem to be all of the forward pass.
        costs = {RECOMPUTE: (0, forward)} | (
            {PRODUCTS: (size, max(forward - saved, forward / 4))} if size else {}
        )
        return {
            way: Option(inputs + kept, 1 + round(1e6 * (seconds + _TRACES[way] * tracing)))
            for way, (kept, seconds) in costs.items()
        }

    def _as_step(self, fn: Callable[[], Any]) -> Callable[[], Any]:
        return self._compiler(fn) if self._compiler else fn

    def _in_two_stages(self, first: Any, second: Any) -> tuple[int, int]:
        """Evaluate with no memory to spare. Give what is held in between, and the peak."""
        mx.synchronize()
        self.peak = max(self.peak, mx.get_peak_memory())
        mx.reset_peak_memory()
        resident = mx.get_active_memory()
        with memory_limit(1):
            eval_arrays(first)
            mx.synchronize()
            held = mx.get_active_memory()
            eval_arrays(second)
        return max(held - resident, 0), max(mx.get_peak_memory() - resident, 0)


@contextmanager
def _unchanged(*roots: Any) -> Iterator[None]:
    before = snapshot_of_call(*roots)
    try:
        yield
    finally:
        before.restore(generators=True)


@float64_safe
def _made_up(like: mx.array) -> mx.array:
    return mx.random.uniform(shape=like.shape, key=mx.random.key(0)).astype(like.dtype)


def _differentiate(it: BlockCall, traced: list[bool]) -> tuple[list[mx.array], Any]:
    leaves = trees.leaves([it.args, it.kwargs])

    def total(params: Any, inputs: dict[int, mx.array]) -> tuple[Any, list[mx.array]]:
        given = (inputs.get(i, x) for i, x in enumerate(leaves))
        args, kwargs = trees.with_leaves([it.args, it.kwargs], given)
        with swapped_parameters(it.block, params):
            result = keep(it._replace(args=args, kwargs=kwargs))
        outputs = list(filter(is_float, trees.leaves(result)))
        return sum((abs(y).sum() for y in outputs), mx.array(0.0)), outputs

    primals = it.block.trainable_parameters(), {i: x for i, x in enumerate(leaves) if traced[i]}
    if not trees.leaves(primals):
        return total(*primals)[1], []
    (_, outputs), gradients = mx.value_and_grad(lambda pair: total(*pair))(primals)
    return outputs, gradients


def _product_calls(it: BlockCall) -> list[tuple[Any, Any, Any]]:
    calls = []

    def note(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        calls.append((call, args, kwargs))
        return call(*args, **kwargs)

    with hooked([m for m in it.block.modules() if dots_saveable("", m)], Level.WATCH, note):
        it.call(*it.args, **it.kwargs)
    return calls


def _product(call: Any, args: Any, kwargs: Any) -> tuple[int, float]:
    """Give the bytes and the time of one layer's result."""
    args, kwargs = trees.map_leaves(lambda x: mx.ones_like(x) if is_float(x) else x, (args, kwargs))
    eval_arrays(args, kwargs)
    result = call(*args, **kwargs)
    return result.nbytes, _time_of(result)


def _time_of(arrays: Any) -> float:
    began = time.perf_counter()
    with memory_limit(1):
        eval_arrays(arrays)
    return time.perf_counter() - began
