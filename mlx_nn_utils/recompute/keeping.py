"""Keeping the outputs of chosen submodules, so that a recomputation skips them.

Note [Kept calls]
A lazy value cannot be marked as saved, for the graph keeps its producer. A call can: in the
replay it becomes a small region of its own, whose outputs are the stored arrays.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import node_id
from .._mlx.nodes import Arrays
from ..engine.region import Region, innermost, replay_error, require_alike
from ..engine.rules import Call
from ..engine.tape import Tape
from ..modules.hooks import Level, hooked
from ..precision import is_float, stop_gradient
from ..state.boundary import Opaque


class _Kept(NamedTuple):
    """What one call of a submodule returned, and the kept calls inside it."""

    outputs: Arrays
    inner: list["_Kept"]


class KeepingRegion(Region):
    """A region whose replays reuse the outputs of ``modules``. Set those before it runs."""

    modules: list[nn.Module]
    _kept: list[_Kept]
    _hook: "_Hook"

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        self._kept = []
        self._hook = _Store(self._kept)
        return super().run(wait_for)

    def as_call(self) -> Call:
        outline = trees.map_leaves(lambda _: None, self._kept)
        inputs = self.inputs + trees.leaves(self._kept)
        return Call(partial(self._replay_with_kept, outline), inputs, self.outputs)

    def _replay_with_kept(self, outline: Any, arrays: Arrays) -> Arrays:
        count = len(self.inputs)
        self._hook = _Reuse(self.modules, trees.with_leaves(outline, arrays[count:]))
        return self.replay(arrays[:count])

    def _call(self) -> Any:
        hook = self._hook
        del self._hook
        hook.region_id = id(self)
        with hooked(self.modules, Level.KEEP, hook):
            return super()._call()


class _KeptCall(KeepingRegion):
    """A submodule's call within a replay, whose results are those that the first run stored."""

    def __init__(self, call: Any, args: Any, kwargs: Any, chosen: set[int], kept: _Kept) -> None:
        super().__init__(call, args, kwargs)
        self.modules = [e.obj for e in self.snapshot.entries if id(e.obj) in chosen]
        self._stored, self._kept = kept

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        self._hook = _Reuse(self.modules, self._kept)
        result, handles = Region.run(self, wait_for)
        require_alike(self._stored, _floats(result))
        self._by_node = dict(zip(map(node_id, _floats(result)), self._stored, strict=True))
        return result, handles

    def as_call(self) -> Call:
        outputs = [self._by_node.get(node_id(y), y) for y in self.outputs]
        return super().as_call()._replace(outputs=outputs)


def _floats(result: Any) -> Arrays:
    return [leaf for leaf in trees.leaves(result) if is_float(leaf)]


class _Hook(Opaque):
    """A hook that acts in one region's run, but not in the regions nested in it."""

    region_id: int

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if innermost.get() == self.region_id:
            return self._intercept(call, args, kwargs)
        return call(*args, **kwargs)

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Store(_Hook):
    """Stores outputs in the first run."""

    def __init__(self, kept: list[_Kept]) -> None:
        self._kept = kept

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, self._kept = self._kept, []
        outputs: Arrays = []
        outer.append(_Kept(outputs, self._kept))
        try:
            result = call(*args, **kwargs)
        finally:
            self._kept = outer
        outputs += map(stop_gradient, _floats(result))
        return result


class _Reuse(_Hook):
    """Hands the stored outputs back in a replay."""

    def __init__(self, modules: list[nn.Module], kept: list[_Kept]) -> None:
        self._chosen = set(map(id, modules))
        self._remaining = kept[::-1]

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._remaining:
            raise replay_error("called a kept submodule more often than the first run")
        with Tape() as tape:
            return tape.record(_KeptCall(call, args, kwargs, self._chosen, self._remaining.pop()))
