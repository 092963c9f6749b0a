"""Running one block a slice of the sequence at a time.

Note [Streaming]
A block's call is one region, so only its input is kept. The first run goes through the slices in
order. In the replay each slice is a region of its own, which hands its cache to the next. Their
results are replaced by zeros, since no backward pass reads them: of each slice, the replay then
evaluates only what fills the cache, until that slice's own turn comes.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.handles import node_id
from .._mlx.nodes import Arrays, own_node, pull_back, zeros
from .._mlx.order import after, memory_barrier
from .._mlx.splitting import split
from .._mlx.threads import outside_transforms
from ..advice import Advice
from ..compiling.calls import Compiled
from ..engine.region import Region, repoint
from ..engine.rules import Call
from ..engine.tape import Tape
from ..offloading.hooks import one_read_for
from ..precision import is_float
from ..rows import has_rows
from ..state.fingerprint import shapes_of, structure_of
from .caches import is_recurrent, parts_of

Arguments = dict[str, Any]

PACKED = "_packed_by"
"""The keyword under which a packed call brings its hook. See Note [Shared prefixes]."""

_LEAST_SLICE = 2
"""Many blocks take a single token for generation, and leave the path that has a gradient."""

_SHORT_TAIL = 8
"""Metal's fused attention backward needs more queries than this."""

_LONG = 1024
"""From this length on, a recurrence's slices share compiled graphs."""


@dataclass(frozen=True)
class StreamHook:
    """The hook that recomputes a block's calls in slices.

    Attributes:
        names: The block's parameters, of which the first takes the hidden state.
        cache: An empty cache for the block, or None if it needs none.
        masks: The parameters that the model fills with a mask.
        chunk_size: The tokens in a slice.
        longest: The length up to which slices are exact, if there is one.
    """

    names: tuple[str, ...]
    cache: Any
    masks: tuple[str, ...]
    chunk_size: int
    longest: int | None = None

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if packed := kwargs.pop(PACKED, None):
            return replace(packed, chunk_size=self.chunk_size)(call, *args, **kwargs)
        arguments = dict(zip(self.names, args, strict=False)) | kwargs
        if parts_of(arguments.get("cache")):
            return call(*args, **kwargs)
        region = (
            _StreamedRegion(_in_order, (call, self, arguments))
            if self._can_slice(arguments)
            else Region(call, args, kwargs)
        )
        with Tape() as tape:
            return tape.record(region)

    def _can_slice(self, arguments: Arguments) -> bool:
        length = arguments[self.names[0]].shape[-2]
        if self.longest is not None and length > self.longest:
            warnings.warn(
                f"[stream_inplace] Beyond {self.longest} tokens this model's positions depend on "
                "the length, so its blocks are recomputed whole. Train on shorter sequences.",
                stacklevel=1,
            )
            return False
        # Without its mask, attention sees later tokens too.
        has_masks = all(arguments.get(name) is not None for name in self.masks)
        return has_masks and bool(self._starts(length))

    def _starts(self, length: int) -> range:
        size = max(self.chunk_size, _LEAST_SLICE)
        return range(size, length - min(size - 1, _SHORT_TAIL), size)

    def slices(self, arguments: Arguments) -> list[Arguments]:
        """Cut the arguments of a call. The slices share one new cache."""
        length = arguments[self.names[0]].shape[-2]
        starts = self._starts(length)
        if self.cache is not None:
            arguments = arguments | {"cache": copy.deepcopy(self.cache)}
        columns = [
            split(x, starts, x.ndim - 2)
            if name == self.names[0]
            else cut_argument(name, x, starts, length)
            for name, x in arguments.items()
        ]
        return [dict(zip(arguments, row, strict=True)) for row in zip(*columns, strict=True)]

    def joined(self, results: list[Any]) -> Any:
        """Join what the slices gave."""
        return _joined(results)


def cut_argument(name: str, value: Any, starts: Sequence[int], length: int) -> list[Any]:
    """Give each slice its part of an argument other than the hidden state."""
    bounds = list(pairwise([0, *starts, length]))
    if name == "offset" and value is not None:
        return [value + start for start, _ in bounds]
    if name != "cache" and trees.is_branch(value) and trees.leaves(value):
        columns = [cut_argument(name, leaf, starts, length) for leaf in trees.leaves(value)]
        return [trees.with_leaves(value, row) for row in zip(*columns, strict=True)]
    if not isinstance(value, mx.array):
        return [value] * len(bounds)
    if "mask" in name and value.shape[-2:] == (length, length):
        return [value[..., start:end, :end] for start, end in bounds]
    if "scale" in name and value.shape == (length, 1):
        return split(value, starts, 0)
    if "kv" in name and value.ndim == 4:  # The keys and values of an earlier block.
        return [value[:, :, :end] for _, end in bounds]
    if "mask" in name and value.ndim == 4 and value.shape[-1] == length:
        return [value[..., :end] for _, end in bounds]
    return split(value, starts, 1) if value.shape[1:2] == (length,) else [value] * len(bounds)


class _StreamedRegion(Region):
    """A block's call, whose replays take another way than its first run."""

    def replay(self, inputs: Arrays) -> Arrays:
        if self._clocks:  # A replay has no results to compare with the first run's.
            raise self._clock_error()
        self._fn = _as_regions
        return super().replay(inputs)


class _Slices:
    """Runs the slices of one call. In a long recurrence they share graphs. See Note [Scalars]."""

    def __init__(self, call: Callable[..., Any], hook: StreamHook, arguments: Arguments) -> None:
        self.plain = self.first_run = partial(_with_own_nodes, call)
        self.graphs: dict[Any, Any] | None = None
        if is_recurrent(hook.cache) and arguments[hook.names[0]].shape[-2] >= _LONG:
            self.first_run = partial(outside_transforms, Compiled(self.plain, Advice("")))
            self.graphs = {}


class _SliceRegion(Region):
    """A slice within a replay, whose result is there only to be differentiated."""

    def record(self, tape: Tape, slices: _Slices) -> Any:
        self._fn, self._graphs = slices.first_run, slices.graphs
        result = tape.record(self)
        self._fn, self._graphs = slices.plain, None
        return result

    def run(self, wait_for: mx.array | None = None) -> tuple[Any, Arrays]:
        result, handles = super().run(wait_for)
        blanks = {node_id(y): own_node(zeros(y)) for y in trees.leaves(result) if is_float(y)}
        repoint([*handles, *self.outputs], blanks)
        return result, handles

    def as_call(self) -> Call:
        if self._graphs is None:
            return super().as_call()
        kind = structure_of(self.snapshot), shapes_of(self.snapshot), *self._used
        return super().as_call()._replace(pull_back=partial(_shared_pull_back, self._graphs, kind))


def _shared_pull_back(
    graphs: dict[Any, Any], kind: Any, fn: Any, inputs: Arrays, targets: list[int], seeds: Any
) -> Any:
    if (key := (kind, tuple(targets), tuple(seeds))) not in graphs:
        graphs[key] = mx.compile(lambda inputs, seeds: pull_back(fn, inputs, targets, seeds))
    return outside_transforms(graphs[key], inputs, seeds)


def _in_order(call: Callable[..., Any], hook: StreamHook, arguments: Arguments) -> Any:
    results, slices = list[Any](), _Slices(call, hook, arguments)
    with one_read_for(call, arguments[hook.names[0]]):
        for part in hook.slices(arguments):
            if results:
                wait_for = memory_barrier([y for y in trees.leaves(results[-1]) if is_float(y)])
                part[hook.names[0]] = after(part[hook.names[0]], wait_for)
            results.append(slices.first_run(part))
    return hook.joined(results)


def _as_regions(call: Callable[..., Any], hook: StreamHook, arguments: Arguments) -> Any:
    slices, parts = _Slices(call, hook, arguments), hook.slices(arguments)
    regions, results = [], []
    with one_read_for(call, arguments[hook.names[0]]), Tape() as tape:
        for part in parts:
            regions.append(_SliceRegion(slices.plain, (part,)))
            results.append(regions[-1].record(tape, slices))
    for region in reversed(regions):  # The cache points at the node that holds it: a cycle.
        region.snapshot.restore_within([parts[0].get("cache")])
    return hook.joined(results)


def _with_own_nodes(call: Callable[..., Any], part: Arguments) -> Any:
    """Tell the results from the cache's arrays and the inputs, even where they are the same."""
    return trees.map_leaves(lambda y: own_node(y) if is_float(y) else y, call(**part))


def _joined(results: list[Any]) -> Any:
    main = trees.leaves(results[0])[0]

    def join(_: str, parts: list[Any]) -> Any:
        if not has_rows(parts[0]):
            return parts[0]
        if parts[0] is main:
            return mx.concatenate(parts, axis=-2)
        # Keys and values for later blocks come from the cache, and so hold all earlier slices.
        grows = parts[0].shape[2:] != parts[-1].shape[2:]
        return parts[-1] if grows else mx.concatenate(parts, axis=1)

    return trees.zip_map(join, results, "[stream_inplace] The results of the slices")
