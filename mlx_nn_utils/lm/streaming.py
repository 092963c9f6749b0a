"""Giving a model's blocks the hook that streams them, once it is verified on each of them."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.nodes import pull_back
from ..modules.hooks import Level, hook_at, hooked, plain_class, set_hook
from ..offloading.hooks import with_weights
from ..precision import is_float
from ..rows import require_count
from .caches import SliceCache, for_slices, is_recurrent, parts_of
from .probing import blocks_of, differ, made_up, probing, require_model, some_tokens
from .slices import Arguments, StreamHook

_Model = TypeVar("_Model", bound=nn.Module)
_WHO = "[stream_inplace]"

_CPU_SLICE, _GPU_SLICE = 128, 512
_CPU_RECURRENT_SLICE, _GPU_RECURRENT_SLICE = 32, 64
"""A recurrence keeps its whole state for each token of a slice."""

_PROBE_LENGTH, _PROBE_SLICE = 19, 5
_WIDEST_WINDOW = 8192


def stream_inplace(model: _Model, *, chunk_size: int | None = None, enabled: bool = True) -> _Model:
    """Make each block of ``model.layers`` recompute itself a slice of the sequence at a time.

    Attention, the MLP and recurrent states are then bounded by the slice. This takes the place of
    :func:`checkpoint_inplace` on those blocks. A call that brings its own cache, as generation
    does, runs as it is. Dropout draws other masks than without slices, and the gradient is exact
    for those drawn.

    Args:
        model: One of mlx-lm's models.
        chunk_size: The tokens in a slice; by default a number that suits the device and the block.
        enabled: False undoes it.

    Returns:
        ``model``.

    Raises:
        ValueError: If a probe shows that slices would change the result. Nothing has changed then.
    """
    require_model(model, _WHO)
    if chunk_size is not None:
        require_count(chunk_size, f"{_WHO} chunk_size")
    blocks = blocks_of(model)
    if not enabled:
        for block in blocks:
            if isinstance(hook_at(block, Level.RECOMPUTE), StreamHook):
                set_hook(block, Level.RECOMPUTE, None)
        return model
    try:
        hooks = verified_hooks(model)
    except Unsliceable as reason:
        raise _refusal(model, reason) from reason.__cause__
    for block, hook in zip(blocks, hooks, strict=True):
        set_hook(block, Level.RECOMPUTE, replace(hook, chunk_size=chunk_size or hook.chunk_size))
    return model


class Unsliceable(ValueError):
    """Why a model's blocks cannot run in slices, as a clause for the caller's own message."""


def verified_hooks(model: nn.Module) -> list[StreamHook]:
    """Make a hook for each block, with the default size of slice; or raise ``Unsliceable``."""
    if not blocks_of(model):
        raise Unsliceable("it has no list of blocks in model.layers")
    if not all(map(callable, blocks_of(model))):
        raise Unsliceable("its blocks are not called as block(x)")
    with probing(model):
        try:
            return _Verifier(model).hooks()
        except Unsliceable:
            raise
        except Exception as error:
            raise Unsliceable(_explain(error)) from error


def _explain(error: Exception) -> str:
    if isinstance(error, AttributeError) and isinstance(error.obj, SliceCache):
        return f"its attention reads the cache's {error.name} itself, as sparse attention does"
    return f"its blocks cannot run on a slice of their arguments ({error!r})"


def _refusal(model: nn.Module, reason: Unsliceable) -> ValueError:
    can_checkpoint = all(map(callable, blocks_of(model)))
    part = "its blocks" if can_checkpoint else "the attention and the MLP in each block"
    return ValueError(
        f"{_WHO} Cannot stream this {plain_class(model).__module__.rpartition('.')[2]} model: "
        f"{reason}. Use checkpoint_inplace on {part} instead."
    )


class _Visit(NamedTuple):
    """How the model calls one block."""

    arguments: Arguments
    cache: Any
    """The empty cache for slices."""
    windows: list[int]


class _Verifier:
    """Compares each block whole and in slices, on made-up hidden states in float32.

    The model's own calls are only traced, to learn their arguments. So one block is evaluated at a
    time, and faults are not hidden by half precision. Of blocks that are built alike, only the
    first has its gradient compared.
    """

    def __init__(self, model: Any) -> None:
        self._model, self._blocks = model, blocks_of(model)
        calls = [MethodType(plain_class(block).__call__, block) for block in self._blocks]
        self._names = [tuple(inspect.signature(call).parameters) for call in calls]
        self._calls = [partial(with_weights, call) for call in calls]

    def hooks(self) -> list[StreamHook]:
        make_cache = getattr(self._model, "make_cache", None)
        caches = make_cache() if make_cache else [SliceCache() for _ in self._blocks]
        cached = self._visits(2, _PROBE_LENGTH, cache=caches)
        hooks, limits, differentiated = [], {}, set[Any]()
        for i, visit in enumerate(self._visits(2, _PROBE_LENGTH)):
            block, arguments = self._blocks[i], visit.arguments
            masks = tuple(k for k, x in arguments.items() if "mask" in k and x is not None)
            hook = StreamHook(self._names[i], cached[i].cache, masks, _PROBE_SLICE)
            windows = {*cached[i].windows, *_settings(block, "window")}
            cache_types = repr(list(map(type, parts_of(hook.cache))))
            kind = plain_class(block), frozenset(windows), cache_types
            parts = kind, *map(plain_class, block.modules())
            self._require_same(i, hook, arguments, gradient=parts not in differentiated)
            differentiated.add(parts)
            if kind not in limits:
                self._cross_windows(i, hook, [w for w in windows if w <= _WIDEST_WINDOW])
                limits[kind] = self._longest(i, hook, arguments)
            hooks.append(
                replace(hook, chunk_size=default_slice_size(hook.cache), longest=limits[kind])
            )
        return hooks

    def _visits(self, rows: int, length: int, **given: Any) -> list[_Visit]:
        visits: dict[int, _Visit] = {}

        def note(i: int, _: Any, /, *args: Any, **kwargs: Any) -> Any:
            if i in visits:
                raise Unsliceable(f"block {i} is called twice")
            arguments = dict(zip(self._names[i], args, strict=False)) | kwargs
            cache = arguments.get("cache")
            sizes = [getattr(c, k, 0) for c in parts_of(cache) for k in ("max_size", "chunk_size")]
            visits[i] = _Visit(arguments, for_slices(cache), list(filter(None, sizes)))
            return self._calls[i](*args, **kwargs)

        with ExitStack() as hooks:
            for i, block in enumerate(self._blocks):
                hooks.enter_context(hooked([block], Level.WATCH, partial(note, i)))
            self._model(some_tokens(rows, length), **given)
        if idle := [i for i in range(len(self._blocks)) if i not in visits]:
            raise Unsliceable(f"block {idle[0]} is not called as block(x)")
        return [visits[i] for i in range(len(self._blocks))]

    def _cross_windows(self, i: int, hook: StreamHook, windows: list[int]) -> None:
        if windows and (length := max(windows) + _PROBE_LENGTH) > _PROBE_LENGTH:
            wide = replace(hook, chunk_size=max(length // 4, _PROBE_SLICE))
            self._require_same(i, wide, self._visits(1, length)[i].arguments, gradient=False)

    def _longest(self, i: int, hook: StreamHook, arguments: Arguments) -> int | None:
        """Find a length beyond which the positions are scaled by the length of the call."""
        for limit in sorted(_settings(self._blocks[i], "max_position")):
            far = replace(hook, cache=for_slices(hook.cache))
            for cache in parts_of(far.cache):
                if isinstance(cache, SliceCache):
                    cache.offset = limit - _PROBE_SLICE
            whole = partial(_in_one_slice, self._calls[i], far)
            if _differ(whole, partial(far, self._calls[i]), arguments, gradient=False):
                return limit
        return None

    def _require_same(self, i: int, hook: StreamHook, arguments: Arguments, gradient: bool) -> None:
        if _differ(self._calls[i], partial(hook, self._calls[i]), arguments, gradient):
            raise Unsliceable(f"block {i} gives another result in slices, through its cache")


def _in_one_slice(call: Callable[..., Any], hook: StreamHook, /, **arguments: Any) -> Any:
    return call(**replace(hook, chunk_size=_PROBE_LENGTH).slices(arguments)[0])


def _differ(whole: Any, sliced: Any, arguments: Arguments, gradient: bool) -> bool:
    """Compare the results, and the gradients of the hidden state."""
    name, like = next(iter(arguments.items()))
    x, seed = mx.random.normal((2, *like.shape))
    others = trees.map_leaves(made_up, {k: v for k, v in arguments.items() if "mask" not in k})

    def results(fn: Any, inputs: list[mx.array]) -> list[mx.array]:
        result = fn(**arguments | others | {name: inputs[0]})
        return [leaf for leaf in trees.leaves(result) if is_float(leaf)]

    ours, theirs = results(sliced, [x]), results(whole, [x])
    # The residual is the same in both, and would hide a difference.
    origins = [x if theirs[0].shape == x.shape else 0, *[0] * (len(theirs) - 1)]
    if len(ours) != len(theirs) or any(map(differ, ours, theirs, origins)):
        return True
    if not gradient:
        return False
    slopes = [pull_back(partial(results, fn), [x], [0], {0: seed})[0] for fn in (sliced, whole)]
    return differ(slopes[0], slopes[1], seed)


def _settings(block: nn.Module, word: str) -> set[int]:
    """Give the numbers that the block's modules hold under a name with ``word`` in it."""
    return {
        value
        for module in block.modules()
        for name, value in vars(module).items()
        if word in name and type(value) is int and value > 1
    }


def default_slice_size(cache: Any) -> int:
    """Give the tokens of a slice that suit the device, for a block with such a cache."""
    on_cpu = mx.default_device() == mx.cpu
    if not is_recurrent(cache):
        return _CPU_SLICE if on_cpu else _GPU_SLICE
    return _CPU_RECURRENT_SLICE if on_cpu else _GPU_RECURRENT_SLICE
