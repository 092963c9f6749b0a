"""``mx.compile`` for a function that reads and writes Python state."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextvars import copy_context
from functools import partial
from typing import Any

import mlx.core as mx

from .._mlx.handles import is_tracing_error, set_random_key
from ..state.boundary import Opaque
from ..state.effects import Effects
from ..state.fingerprint import fingerprint
from ..state.handlers import CACHE
from ..state.snapshot import Snapshot

MAX_GRAPHS = 8
"""Each graph pins buffers, and Metal allows only so many."""


class Compiled(Opaque):
    """Calls ``fn`` through a compiled graph, with the results and side effects of a plain call.

    Every array that the call can reach is an input of the graph. All else that it can reach
    chooses the graph, so a change in Python leads to a new trace instead of being ignored.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._fn = fn
        self._graphs: OrderedDict[Hashable, _Graph] = OrderedDict()

    def __call__(self, *args: Any) -> Any:
        state = Snapshot(self._fn, args)
        key = fingerprint(state), str(mx.default_stream(mx.default_device()))
        graph = self._graphs.pop(key, None) or _Graph()
        result, repeatable = graph.run(self._fn, args, state)
        if repeatable:
            self._graphs[key] = graph
            if len(self._graphs) > MAX_GRAPHS:
                self._graphs.popitem(last=False)
        return result


class _Graph:
    """One compiled trace, and the effects that went with it."""

    _effects: Effects

    def __init__(self) -> None:
        # The compiled function outlives the call, so it must not hold the call's state.
        pending: list[Callable[[list[mx.array]], list[mx.array]]] = []
        self._pending = pending
        self._compiled = mx.compile(lambda placeholders: pending[0](placeholders))

    def run(self, fn: Callable[..., Any], args: Any, state: Snapshot) -> tuple[Any, bool]:
        self._pending.append(lambda xs: copy_context().run(self._trace, fn, args, state, xs))
        try:
            outputs = self._compiled(state.values)
        except ValueError as error:
            if not is_tracing_error(error):
                raise
            raise ValueError(
                "[make_train_step] The step reads the value of an array (item(), mx.eval, or an "
                "if on it), which a compiled step cannot. Return the array as a metric, or pass "
                "compile=False."
            ) from error
        finally:
            self._pending.clear()
        return self._effects.apply(state, outputs), self._effects.repeatable

    def _trace(
        self, fn: Callable[..., Any], args: Any, state: Snapshot, placeholders: list[mx.array]
    ) -> list[mx.array]:
        outputs: list[mx.array] = []
        state.warn_of_unrepeatable()
        try:
            _substitute(state, placeholders)
            before = Snapshot(fn, args)
            self._effects = Effects(before, fn(*args), outputs)
        except BaseException:
            for entry, _ in state.changes():
                if entry.handler is CACHE:  # Its new results will never get values.
                    entry.obj.cache_clear()
            raise
        finally:
            state.restore()
            set_random_key(state.values[0])
        return outputs


def _substitute(state: Snapshot, placeholders: list[mx.array]) -> None:
    """Put placeholders in the place of the state's arrays.

    A handle is overwritten only where it cannot be replaced, as in a tuple. A recomputed region
    in the graph holds on to the handles it saw, and the real ones would pin old weights.
    """
    fixed = {id(state.arrays[0])}.union(id(part) for e in state.entries for part in e.parts)
    pairs = list(zip(state.arrays, placeholders, strict=True))
    state.point([new if id(old) in fixed else old for old, new in pairs])
    replacements = {id(old): new for old, new in pairs if id(old) not in fixed}
    for entry in state.entries:
        if not replacements.keys().isdisjoint(map(id, entry.contents)):
            entry.write([replacements.get(id(x), x) for x in entry.contents])
