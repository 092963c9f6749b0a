"""The strategies for running a block under a gradient, and the one hook that applies them.

Note [Milestones]
A memory limit is no barrier: Metal looks at it only when it commits a command buffer, and the CPU
after every tenth task. So under a tight budget, each call of a block lists a barrier for its
result, and one for its gradients. The step evaluates them one by one. Blocks then run as they were
measured: alone, even where they do not depend on each other, and from an empty queue. Where all
blocks fit at their peaks at once, there is no barrier at all.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, node_id, overwrite
from .._mlx.order import barrier, gradient_within, gradients_before
from ..engine.region import Region, innermost
from ..engine.segment import Segment
from ..modules.blocks import blocks_by_path
from ..modules.hooks import Hook, Level, hook_at, hooked
from ..offloading.readers import Reader, sharing_layers
from ..policies import dots_saveable, nothing_saveable
from ..precision import is_float
from ..recompute.remat import RecomputeHook
from ..recompute.scanned_module import ScannedModule
from ..state.boundary import Opaque

KEEP, MATMULS, RECOMPUTE = "keep", "keep products", "recompute"
IN_SEGMENT, ENDS_SEGMENT = "segment", "segment's end"
STREAM = "stream"

Strategies = dict[str, str]
"""A strategy for each call, by the block's path. A block's later calls have a number after that."""

Note = Callable[[mx.array], None]
Hooks = Callable[[Note], AbstractContextManager[object]]
"""Applies a plan for the length of one trace, and gives its milestones to the function."""


class Reading(NamedTuple):
    """How blocks whose weights are on disk read them."""

    is_shared: bool = False
    """Whether the micro-batches go through each block side by side, on one read."""
    is_ahead: bool = False
    """Whether a block's read starts while the one before computes."""


class BlockCall(NamedTuple):
    """A block that is about to be called."""

    name: str
    block: nn.Module
    call: Callable[..., Any]
    stream: Hook | None
    """The block's own hook, if that saves more than any policy."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def stream_of(block: nn.Module) -> Hook | None:
    """Give the hook of ``block``, if it recomputes in a way that saves more than any policy."""
    hook = hook_at(block, Level.RECOMPUTE)
    return None if isinstance(hook, RecomputeHook) else hook


@dataclass(unsafe_hash=True)
class _Hook(Opaque):
    """Hands the calls of one block to a function. All are equal, so none tells blocks apart."""

    path: str = field(compare=False)
    block: nn.Module = field(compare=False)
    handle: Callable[[BlockCall], Any] = field(compare=False)

    def __post_init__(self) -> None:
        self._own, self._stream = hook_at(self.block, Level.RECOMPUTE), stream_of(self.block)
        self.calls = 0
        self.is_called = False

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_called = True
        if innermost.get() is not None:  # The region around it decides what is kept.
            return self._own(call, *args, **kwargs) if self._own else call(*args, **kwargs)
        self.calls += 1
        name = self.path if self.calls == 1 else f"{self.path} (call {self.calls})"
        return self.handle(BlockCall(name, self.block, call, self._stream, args, kwargs))


@contextmanager
def intercepting(model: nn.Module, handle: Callable[[BlockCall], Any]) -> Iterator[list[_Hook]]:
    """Have ``handle`` make the calls of the model's repeated blocks, for a while."""
    hooks = [_Hook(*item, handle) for item in blocks_by_path(model, ScannedModule).items()]
    with ExitStack() as undo:
        for hook in hooks:
            undo.enter_context(hooked([hook.block], Level.RECOMPUTE, hook))
        yield hooks


@contextmanager
def following(
    model: nn.Module,
    strategies: Strategies,
    has_milestones: bool,
    note: Note,
    reading: Reading | None = None,
) -> Iterator[None]:
    """Make each call by its strategy, for a while. One that was not foreseen is recomputed."""
    is_shared, is_ahead = reading or Reading()
    reader = Reader(is_shared, note if is_ahead else None)
    follower = _Follower(strategies, note if has_milestones else None, reader)
    with sharing_layers(note) if is_shared else nullcontext(), intercepting(model, follower):
        yield


def keeping(model: nn.Module, strategies: Strategies, _: Note) -> AbstractContextManager[object]:
    """Make the calls as a plain step does, with no barrier. One not foreseen is recomputed."""
    unforeseen = _Follower({}, None, Reader(False, None))
    return intercepting(
        model,
        lambda it: it.call(*it.args, **it.kwargs) if it.name in strategies else unforeseen(it),
    )


class _Follower:
    def __init__(self, strategies: Strategies, note: Note | None, reader: Reader) -> None:
        self._strategies, self._note, self._reader = strategies, note, reader
        self._segment: Segment | None = None

    def __call__(self, it: BlockCall) -> Any:
        strategy = STREAM if it.stream else self._strategies.get(it.name, RECOMPUTE)
        # A segment's backward pass is one, so only its first block has a milestone for that.
        is_inside = self._segment is not None and strategy in (IN_SEGMENT, ENDS_SEGMENT)
        with self._reader.in_use(), ExitStack() as undo:
            if strategy == KEEP or (self._note and not is_inside):
                inputs, is_kept = [it.args, it.kwargs], strategy == KEEP
                undo.enter_context(in_order(it.block, inputs, self._note, is_kept))
            result = self._run(it, strategy)
        if self._note:
            self._note(barrier(filter(is_float, trees.leaves(result))))
        return result

    def _run(self, it: BlockCall, strategy: str) -> Any:
        if strategy == KEEP:
            return it.call(*it.args, **it.kwargs)
        if strategy in (IN_SEGMENT, ENDS_SEGMENT):
            segment, is_last = self._segment or Segment(), strategy == ENDS_SEGMENT
            self._segment = None if is_last else segment
            return segment.record(Region(it.call, it.args, it.kwargs), is_last)
        policy = dots_saveable if strategy == MATMULS else nothing_saveable
        return (it.stream or RecomputeHook(policy))(it.call, *it.args, **it.kwargs)


@contextmanager
def in_order(
    block: nn.Module, inputs: Any, note: Note | None, is_kept: bool = True
) -> Iterator[None]:
    """Have the gradients of a call in this block finished before those of the call before.

    A kept call's milestone takes in the gradient of its input too. Or else what that reads would
    stay in memory while another call on the same input goes backward.
    """
    floats = list(filter(is_float, trees.leaves(inputs)))[:1]
    weights = list({id(x): x for x in trees.leaves(block.trainable_parameters())}.values())
    handles = weights or (floats if note else [])
    tapped, own = list(map(alias, handles)), list(map(alias, handles))
    noted: list[weakref.ref[mx.array]] = []

    def note_gradients(milestone: mx.array) -> None:
        if note:
            note(milestone)
            noted[:] = [weakref.ref(milestone)] if takes_input else []

    if takes_input := bool(note and is_kept and floats and weights):
        x = gradient_within(alias(floats[0]), noted)
        tapped = [*gradients_before(x, own, note_gradients), x]
        handles, own = [*handles, floats[0]], [*own, alias(floats[0])]
    elif floats and own:
        tapped = gradients_before(alias(floats[0]), own, note_gradients)
    try:
        for handle, value in zip(handles, tapped, strict=True):
            overwrite(handle, value)
        yield
    finally:
        for handle, value, before in zip(handles, tapped, own, strict=True):
            if node_id(handle) == node_id(value):  # Or else the block has written to it.
                overwrite(handle, before)
