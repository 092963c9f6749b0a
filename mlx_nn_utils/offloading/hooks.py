"""The hooks that read a module's weights when it is called."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from .. import trees
from .._mlx.order import barrier, gradients_before
from .._mlx.tracing import is_abstract
from ..engine.region import Region, innermost
from ..engine.tape import Tape
from ..modules.hooks import Level, hook_at
from ..modules.slots import Slot
from ..precision import is_float, never_evaluated
from ..state.boundary import Opaque
from .files import WHO, ChangedFileError, require_unchanged_files, watched
from .holding import Held
from .readers import note_for_layers, reader
from .weights import (
    NeedsEager,
    WeightOnDisk,
    is_compiling,
    on_disk,
    own_on_disk,
    reading,
    settle,
)

_around_model: ContextVar[int | None] = ContextVar("around_model", default=None)
"""The region in which the model was called. Any other is a block's own, and frees its weights."""


class ReadHook(Opaque):
    """Reads the weights of a block or a layer. Its call is recomputed, so that they are freed."""

    def __init__(self, held: Held | None = None) -> None:
        self.held = held or Held()

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if innermost.get() is None:
            self.held.glance()
        if not on_disk(call.__self__):
            return call(*args, **kwargs)
        if hook_at(call.__self__, Level.RECOMPUTE) or innermost.get() != _around_model.get():
            return with_weights(call, *args, **kwargs)
        # With a milestone on each side, all micro-batches are through before the next read starts.
        note = note_for_layers.get() if innermost.get() is None else None
        if note and args and is_float(args[0]):
            args = *gradients_before(args[0], [args[0]], note), *args[1:]
        with Tape() as tape:
            result = tape.record(Region(partial(with_weights, call), args, kwargs))
        if note:
            note(barrier(filter(is_float, trees.leaves(result))))
        return result

    def __reduce__(self) -> Any:
        return type(self), ()  # A copy of the model holds ordinary arrays.


class ModelHook(ReadHook):
    """Serves the model's own code, which may use a weight without calling its layer."""

    def __call__(self, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        model = call.__self__
        if innermost.get() is None and self.held.note(model):
            _require_eager([args, kwargs])
            if self.held.files not in (watched.get() or ()):  # A step has done it.
                settle(model)
        with reading(outside_blocks(model), reader.get(), as_resting=True):
            outer = _around_model.set(innermost.get())
            try:
                return call(*args, **kwargs)
            finally:
                _around_model.reset(outer)


def with_weights(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a module's method, with a read of its weights."""
    with reading(on_disk(call.__self__), reader.get(), [args, kwargs]):
        return call(*args, **kwargs)


def _require_eager(arguments: Any) -> None:
    if is_compiling.get():
        raise NeedsEager
    if any(map(is_abstract, (x for x in trees.leaves(arguments) if isinstance(x, mx.array)))):
        raise ValueError(
            f"{WHO} The model is called under mx.compile or mx.vmap, and a compiled graph would "
            "keep all its weights in memory. Leave that out, or use make_train_step."
        )


def outside_blocks(model: nn.Module) -> list[tuple[Slot, WeightOnDisk]]:
    """List the weights on disk that lie in no block, such as the embedding and the head."""
    found = own_on_disk(model) if never_evaluated else []
    for child in _children(model) if never_evaluated else ():
        if not (hook_at(child, Level.READ) and _children(child)):
            found += outside_blocks(child)
    return found


def _children(module: nn.Module) -> list[nn.Module]:
    named: Any = tree_flatten(module.children(), is_leaf=nn.Module.is_module)
    return [child for _, child in named]


def one_read_for(call: Any, inputs: Any) -> AbstractContextManager[None]:
    """Have all uses of ``call``, as a recomputing hook gets it, share one read in the block."""
    while isinstance(call, partial) and not isinstance(call.func, ReadHook) and call.args:
        call = call.args[0]  # Another hook's own call.
    is_read = isinstance(call, partial) and isinstance(call.func, ReadHook)
    return reading(on_disk(call.args[0].__self__) if is_read else [], reader.get(), inputs)


@contextmanager
def watching_files(model: nn.Module) -> Iterator[None]:
    """Run one step, whose reads :func:`require_unchanged_files` then vouches for."""
    if not never_evaluated:
        yield
        return
    token = watched.set(set())
    try:
        for module in model.modules():
            if isinstance(hook := hook_at(module, Level.READ), ModelHook):
                hook.held.note(module)
        settle(model)
        yield
    except (RuntimeError, ValueError) as error:
        if not isinstance(error, ChangedFileError):
            require_unchanged_files()  # MLX's own words for a truncated file name no cause.
        raise
    finally:
        watched.reset(token)
