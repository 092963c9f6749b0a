"""Keeping the outputs of chosen submodules, so that a recomputation skips them.

A lazy value cannot be marked as saved, for the graph keeps its producer. A call can: in the
replay it becomes a small region of its own, whose outputs are the stored arrays.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..handles import node_id
from ..precision import is_float
from ..state.kinds import Opaque
from .hooks import KEEP, hooked
from .nodes import Arrays
from .recording import Recording, replay_error, repoint, require_alike
from .tape import Call, connect


class _Kept(NamedTuple):
    """What one call of a submodule returned, and the kept calls inside it."""

    outputs: Arrays
    inner: list["_Kept"]


def run_keeping(recording: Recording, modules: list[nn.Module]) -> Any:
    """Make the recorded call, to be recomputed except for the outputs of ``modules``."""
    store = _Store()
    result, handles = recording.run(store.on(modules))
    _connect(recording, handles, modules, store.kept, {})
    return result


def _connect(
    recording: Recording,
    handles: Arrays,
    modules: list[nn.Module],
    kept: list[_Kept],
    stored: dict[int, mx.array],
) -> None:
    """Connect a call whose replay reuses ``kept``, and whose outputs may be ``stored`` ones."""
    nodes = [node_id(output) for output in recording.outputs]
    outputs = [stored.get(node, y) for node, y in zip(nodes, recording.outputs, strict=True)]
    outline = trees.map_leaves(lambda _: None, kept)
    replay = partial(_replay, recording, modules, outline)
    connected = connect([Call(replay, recording.inputs + trees.leaves(kept), outputs)])
    repoint(handles, dict(zip(nodes, connected, strict=True)))


def _replay(recording: Recording, modules: list[nn.Module], outline: Any, arrays: Arrays) -> Arrays:
    count = len(recording.inputs)
    reuse = _Reuse(modules, trees.with_leaves(outline, arrays[count:]))
    return recording.replay(arrays[:count], reuse.on(modules))


def _floats(result: Any) -> Arrays:
    return [leaf for leaf in trees.leaves(result) if is_float(leaf)]


_acting: ContextVar["_Hook | None"] = ContextVar("acting", default=None)


class _Hook(Opaque):
    """A hook that acts during its own run, but not in the regions nested in it."""

    @contextmanager
    def on(self, modules: list[nn.Module]) -> Iterator[None]:
        outer = _acting.set(self)
        try:
            with hooked(modules, KEEP, self):
                yield
        finally:
            _acting.reset(outer)

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _acting.get() is self:
            return self._intercept(call, args, kwargs)
        return call(*args, **kwargs)

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _Store(_Hook):
    """Stores outputs in the first run."""

    def __init__(self) -> None:
        self.kept: list[_Kept] = []

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outer, self.kept = self.kept, []
        outputs: Arrays = []
        outer.append(_Kept(outputs, self.kept))
        try:
            result = call(*args, **kwargs)
        finally:
            self.kept = outer
        outputs += map(mx.stop_gradient, _floats(result))
        return result


class _Reuse(_Hook):
    """Hands the stored outputs back in a replay."""

    def __init__(self, modules: list[nn.Module], kept: list[_Kept]) -> None:
        self._chosen = set(map(id, modules))
        self._remaining = kept[::-1]

    def _intercept(self, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._remaining:
            raise replay_error("called a kept submodule more often than the first run")
        outputs, inner = self._remaining.pop()
        recording = Recording(call, args, kwargs, None)
        modules = [e.obj for e in recording.snapshot.entries if id(e.obj) in self._chosen]
        result, handles = recording.run(_Reuse(modules, inner).on(modules))
        require_alike(outputs, _floats(result))
        stored = dict(zip(map(node_id, _floats(result)), outputs, strict=True))
        _connect(recording, handles, modules, inner, stored)
        return result
