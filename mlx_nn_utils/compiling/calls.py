"""Calling a function that reads and writes Python state, as it is or through ``mx.compile``."""

from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator
from contextvars import copy_context
from typing import Any

import mlx.core as mx

from .._mlx.handles import is_tracing_error, set_random_key
from ..advice import Advice
from ..offloading.weights import NeedsEager, is_compiling
from ..precision import float64_safe
from ..state.boundary import Opaque
from ..state.effects import Effects
from ..state.fingerprint import shapes_of
from ..state.handlers import CACHE
from ..state.snapshot import Snapshot, snapshot_of_call
from ..state.tracker import Tracker
from .guards import Count, NeedsBound, bounds
from .retraces import Retraces

MAX_GRAPHS = 64
"""Enough for lengths up to 2,048 padded to multiples of 32. Each graph pins a few buffers."""


class Eager(Opaque):
    """Calls ``fn``, and shows the state that the call reads to ``before`` first."""

    def __init__(self, fn: Callable[..., Any], advice: Advice) -> None:
        self._fn, self._advice = fn, advice
        # The arguments' containers are new at each call, so the tracker follows only their leaves.
        self._leaves: list[Any] = []
        self._tracker = Tracker(self._leaves, fn)

    def __call__(self, *args: Any, before: Callable[[Snapshot], None] = lambda _: None) -> Any:
        try:
            self._leaves.clear()
            outline = _take_apart(args, self._leaves)
            state, structure = self._tracker.snapshot()
            before(state)
            return self._run(outline, state, structure)
        finally:
            self._tracker.release()
            self._leaves.clear()

    def _run(self, outline: Any, state: Snapshot, structure: Hashable) -> Any:
        return self._fn(*_put_together(outline, iter(self._leaves)))


class Compiled(Eager):
    """Calls ``fn`` through a compiled graph, with the results and side effects of a plain call.

    Note [Choosing a graph]
    Every array that the call reads is an input of the graph. All else that it reads chooses the
    graph, so a change in Python leads to a new trace instead of being ignored. Code that may
    read a clock, or draw without a seed, is not compiled.
    """

    def __init__(self, fn: Callable[..., Any], advice: Advice) -> None:
        super().__init__(fn, advice)
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()
        self._retraces = Retraces(advice)
        self._eager: deque[Hashable] = deque(maxlen=MAX_GRAPHS)

    def _run(self, outline: Any, state: Snapshot, structure: Hashable, *told: int) -> Any:
        stream = str(mx.default_stream(mx.default_device()))
        key = frozenset([(structure, outline, shapes_of(state), stream, told)])  # Hashed only once.
        graph = self._graphs.get(key)
        if key in self._eager or state.unrepeatable:
            return super()._run(outline, state, structure)
        if graph is None:
            if not told:
                self._retraces.note_trace(state, self._leaves)
            graph = _Graph(key)
        else:
            self._retraces.reuses += 1
        try:
            result = graph.run(state, lambda inputs: self._trace(outline, state, inputs, told))
        except BaseException as error:
            _abandon(state)
            if isinstance(error, NeedsEager):
                self._eager.append(key)
                return super()._run(outline, state, structure)
            if not is_tracing_error(error):
                raise
            raise ValueError(
                f"{self._advice.who} The step reads the value of an array (item(), mx.eval, or an "
                "if on it), which a compiled step cannot. Return the array as a metric, or pass "
                "compile=False."
            ) from error
        if graph.effects.repeatable:
            self._graphs[graph.key] = graph  # That very key is found without comparing shapes.
            self._graphs.move_to_end(graph.key)
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        if isinstance(result, Count):  # See Note [Guards].
            return self._run(outline, state, structure, *told, result.bound())
        return result

    def _trace(
        self, outline: Any, state: Snapshot, placeholders: list[mx.array], told: tuple[int, ...]
    ) -> tuple[Effects, list[mx.array]]:
        outputs: list[mx.array] = []
        is_compiling.set(True)  # The trace has a context of its own.
        _substitute(state, placeholders)
        set_random_key(placeholders[0])
        bounds.set(iter(told))
        before = snapshot_of_call(self._leaves, self._fn)
        try:
            effects = Effects(before, super()._run(outline, state, None), outputs)
        except NeedsBound as stop:
            has_drawn = any(entry.handler.generator for entry, _ in before.changes())
            before.restore(generators=True)
            effects = Effects(before, stop.args[0], outputs)
            effects.repeatable &= not has_drawn
        state.restore()
        return effects, outputs


class _Graph:
    """One compiled trace, and the effects that went with it."""

    effects: Effects

    def __init__(self, key: Hashable) -> None:
        self.key = key
        # The compiled function outlives the call, so it must not hold the call's state.
        pending: list[Callable[[list[mx.array]], list[mx.array]]] = []
        self._pending = pending
        self._compiled = mx.compile(lambda placeholders: pending[-1](placeholders))

    def run(self, state: Snapshot, trace: Callable[[list[mx.array]], Any]) -> Any:
        def traced(placeholders: list[mx.array]) -> Any:
            self.effects, outputs = copy_context().run(trace, placeholders)
            return _as_operations(outputs)

        try:
            self._pending.append(traced)
            outputs = self._compiled(state.values)
        finally:
            self._pending.clear()
        return self.effects.apply(state, outputs)


@float64_safe
def _as_operations(outputs: list[mx.array]) -> list[mx.array]:
    """MLX 0.30.6 fails to compile an output that is a constant equal to another one."""
    return [y if y.ndim else mx.contiguous(y) for y in outputs]


def _abandon(state: Snapshot) -> None:
    """Leave no placeholder of a failed trace behind, not even in a cache that it filled."""
    state.restore()
    for entry, _ in state.changes():
        if entry.handler is CACHE:
            entry.obj.cache_clear()


def _substitute(state: Snapshot, placeholders: list[mx.array]) -> None:
    """Put placeholders in the place of the state's arrays.

    A handle is overwritten only where it cannot be replaced, as in a tuple. A recomputed region
    in the graph holds on to the handles it saw, and the real ones would pin old weights.
    """
    replaceable = {id(x) for entry in state.entries if entry.handler.write for x in entry.contents}
    replaceable -= {id(part) for entry in state.entries for part in entry.parts}
    pairs = list(zip(state.arrays, placeholders, strict=True))
    state.point([old if id(old) in replaceable else new for old, new in pairs])
    replacements = {id(old): new for old, new in pairs if id(old) in replaceable}
    for entry in state.entries:
        if not replacements.keys().isdisjoint(map(id, entry.contents)):
            entry.write([replacements.get(id(x), x) for x in entry.contents])


def _take_apart(node: Any, leaves: list[Any]) -> Hashable:
    """Move what plain containers hold to ``leaves``, and give their outline."""
    if type(node) is dict:
        return dict, tuple(node), tuple([_take_apart(x, leaves) for x in node.values()])
    if type(node) is list or type(node) is tuple:
        return type(node), (), tuple([_take_apart(x, leaves) for x in node])
    leaves.append(node)
    return None


def _put_together(outline: Any, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, children = outline
    values = [_put_together(child, leaves) for child in children]
    return dict(zip(keys, values, strict=True)) if kind is dict else kind(values)
