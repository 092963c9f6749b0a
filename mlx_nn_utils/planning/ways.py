"""The ways to run a block under a gradient, and the hook that follows a choice of them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import mlx.nn as nn

from .. import trees
from .._mlx.order import gradients_before
from ..engine.region import Region, innermost
from ..engine.segment import Segment
from ..modules.blocks import repeated_blocks
from ..modules.hooks import Level, hook_at, hooked
from ..modules.parameters import swapped_parameters
from ..policies import dots_saveable, nothing_saveable
from ..precision import is_float
from ..recompute.remat import RecomputeHook
from ..recompute.scanned_module import ScannedModule
from ..state.boundary import Opaque

KEEP, PRODUCTS, RECOMPUTE = "keep", "keep products", "recompute"
IN_SEGMENT, ENDS_SEGMENT = "segment", "segment's end"
STREAM = "stream"

Ways = dict[str, str]
"""A way for each call, by the block's path. A block's later calls have a number after that."""


class BlockCall(NamedTuple):
    """A block that is about to be called."""

    name: str
    block: nn.Module
    call: Callable[..., Any]
    stream: Any
    """The block's hook, if that saves more than any policy."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def streams(block: nn.Module) -> bool:
    """Tell whether ``block`` has a way of recomputing that saves more than any policy."""
    return not isinstance(hook_at(block, Level.RECOMPUTE), (RecomputeHook, type(None)))


class _Hook(Opaque):
    """Hands the calls of one block to a function."""

    def __init__(self, path: str, block: nn.Module, handle: Callable[[BlockCall], Any]) -> None:
        self._path, self._block, self._handle = path, block, handle
        self._own = hook_at(block, Level.RECOMPUTE)
        self._stream = self._own if streams(block) else None
        self._calls = 0

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if innermost.get() is not None:  # The region around it decides what is kept.
            return self._own(call, *args, **kwargs) if self._own else call(*args, **kwargs)
        self._calls += 1
        name = self._path if self._calls == 1 else f"{self._path} (call {self._calls})"
        return self._handle(BlockCall(name, self._block, call, self._stream, args, kwargs))


@contextmanager
def intercepting(model: nn.Module, handle: Callable[[BlockCall], Any]) -> Iterator[None]:
    """Have ``handle`` make the calls of the model's repeated blocks, for a while."""
    blocks = {id(b) for group in repeated_blocks(model, ScannedModule).values() for b in group}
    found = {id(m): (path, m) for path, m in model.named_modules() if id(m) in blocks}
    with ExitStack() as hooks:
        for path, block in found.values():
            hooks.enter_context(hooked([block], Level.RECOMPUTE, _Hook(path, block, handle)))
        yield


class Follower:
    """Makes each call in the way chosen for it. One that was not foreseen is recomputed."""

    def __init__(self, ways: Ways) -> None:
        self._ways, self._segment = ways, Segment()

    def __call__(self, it: BlockCall) -> Any:
        way = self._ways.get(it.name, RECOMPUTE)
        if it.stream or way == KEEP:
            return keep(it)
        if way in (IN_SEGMENT, ENDS_SEGMENT):
            segment = self._segment
            if way == ENDS_SEGMENT:
                self._segment = Segment()
            return segment.record(Region(it.call, it.args, it.kwargs), way == ENDS_SEGMENT)
        hook = RecomputeHook(dots_saveable if way == PRODUCTS else nothing_saveable)
        return hook(it.call, *it.args, **it.kwargs)


def keep(it: BlockCall) -> Any:
    """Call a block as it is, but have its gradients finished before those of the one before."""
    if it.stream:
        return it.stream(it.call, *it.args, **it.kwargs)
    params = it.block.trainable_parameters()
    x = next(filter(is_float, trees.leaves([it.args, it.kwargs])), None)
    if x is None or not (weights := trees.leaves(params)):
        return it.call(*it.args, **it.kwargs)
    with swapped_parameters(it.block, trees.with_leaves(params, gradients_before(x, weights))):
        return it.call(*it.args, **it.kwargs)
