"""Running one block once on a prefix, and then on the rest of each row.

Note [Shared prefixes]
The model is called on whole rows, so that masks and positions are its own. A hook around each block
packs the hidden state: each span of positions once for the rows that share it. Inside whatever
recomputes the block, these are slices as in Note [Streaming], and the cache is repeated between
them. So a block stays one call, which keeps only its packed input. The whole rows that the model
gets back are never evaluated if it only hands them to the next block.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from typing import Any, NamedTuple

import mlx.core as mx

from ... import trees
from ..._mlx.splitting import split
from ..caches import parts_of
from ..slices import PACKED, Arguments, StreamHook, cut_argument


class Span(NamedTuple):
    """So many positions, in which each ``group`` rows in turn have the same tokens."""

    group: int
    length: int


class Known(NamedTuple):
    """What a block has made of the first span before, for one row."""

    cache: Any
    result: Any


@dataclass(frozen=True)
class PackedHook(StreamHook):
    """Streams a call whose hidden state is packed.

    Attributes:
        spans: All the positions of a row. Each group divides the one before, and the last is 1.
        known: With it, the first span is not computed.
    """

    spans: tuple[Span, ...] = ()
    known: Known | None = None

    @staticmethod
    def of(hook: StreamHook, spans: tuple[Span, ...], known: Known | None = None) -> "PackedHook":
        """Make the one for a block that ``hook`` streams. Each span is one slice."""
        length = sum(span.length for span in spans)
        return PackedHook(hook.names, hook.cache, hook.masks, length, None, spans, known)

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(partial(self._widening, call), *args, **kwargs)

    def pack(self, rows: mx.array) -> mx.array:
        """Give one row for each group of the first span, with all its spans in turn."""
        parts = split(rows, self._offsets[1:], 1)
        return _packed([x[:: span.group] for x, span in zip(parts, self.spans, strict=True)])

    def unpack(self, packed: mx.array) -> mx.array:
        """Give the whole rows."""
        parts = zip(self._parts(packed), self.spans, strict=True)
        return mx.concatenate([mx.repeat(x, span.group, 0) for x, span in parts], 1)

    def unstreamed(self, call: Callable[..., Any], /, packed: mx.array, **others: Any) -> Any:
        """Make the call, and recompute nothing."""
        parts = self.slices({self.names[0]: packed} | others)
        return self.joined([self._widening(call, **part) for part in parts])

    def slices(self, arguments: Arguments) -> list[Arguments]:
        if self.cache is not None:
            cache = self.known.cache if self.known else self.cache
            arguments = arguments | {"cache": copy.deepcopy(cache)}
        parts = self._parts(arguments[self.names[0]])
        slices, starts, groups = list[Arguments](), list[int](), list[int]()
        for x, span, offset in zip(parts, self.spans, self._offsets, strict=True):
            own = self._starts(span.length)
            slices += [{self.names[0]: piece} for piece in split(x, own, 1)]
            starts += [offset + start for start in (0, *own)]
            groups += [span.group] * (len(own) + 1)
        length = sum(span.length for span in self.spans)
        for name in (name for name in arguments if name != self.names[0]):
            values = cut_argument(name, arguments[name], starts[1:], length)
            for part, value, group in zip(slices, values, groups, strict=True):
                first_rows = partial(_first_rows, name, len(parts[-1]), group)
                is_whole = group == 1 or name == "cache"
                part[name] = value if is_whole else trees.map_leaves(first_rows, value)
        return slices[len(self._starts(self.spans[0].length)) + 1 :] if self.known else slices

    def joined(self, results: list[Any]) -> Any:
        spans, rest = [self.known.result] if self.known else [], iter(results)
        for span in self.spans[len(spans) :]:
            spans.append(super().joined(list(islice(rest, len(self._starts(span.length)) + 1))))
        mains = [trees.leaves(each)[0] for each in spans]
        repeated = trees.map_leaves(partial(self._repeated, len(mains[-1])), spans)
        return with_first(super().joined(repeated), _packed(mains))

    def _can_slice(self, arguments: Arguments) -> bool:
        return True

    @property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(span.length for span in self.spans[:-1])]

    def _parts(self, packed: mx.array) -> list[mx.array]:
        sizes = [self.spans[0].group // span.group * span.length for span in self.spans]
        parts = zip(split(packed, list(accumulate(sizes[:-1])), 1), self.spans, strict=True)
        return [x.reshape(-1, span.length, packed.shape[2]) for x, span in parts]

    def _repeated(self, rows: int, leaf: Any) -> Any:
        """Give each of so many rows what an earlier span has made for its group."""
        if not isinstance(leaf, mx.array) or leaf.ndim < 2:
            return leaf
        groups = [span.group for span in self.spans]
        ratios = {a // b for a in groups for b in groups if a > b}
        is_narrow = any(len(leaf) * ratio == rows for ratio in ratios)
        return mx.repeat(leaf, rows // len(leaf), 0) if is_narrow else leaf

    def _widening(self, call: Callable[..., Any], /, **arguments: Any) -> Any:
        """Give each row what its prefix has left in the cache, and make the call."""
        repeated = partial(self._repeated, len(arguments[self.names[0]]))
        for cache in parts_of(arguments.get("cache")):
            vars(cache).update(trees.map_leaves(repeated, dict(vars(cache))))
        return call(**arguments)


def _packed(parts: list[mx.array]) -> mx.array:
    return mx.concatenate([x.reshape(len(parts[0]), -1, x.shape[2]) for x in parts], 1)


def _first_rows(name: str, rows: int, group: int, leaf: Any) -> Any:
    least = 3 if "mask" in name or "scale" in name else 2  # These have no axis for the batch.
    has_batch = isinstance(leaf, mx.array) and leaf.ndim >= least and len(leaf) == rows
    return leaf[::group] if has_batch else leaf


def unpacking(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The hook that makes a packed call, unless the block has streamed it."""
    hook = kwargs.pop(PACKED, None)
    return hook.unstreamed(call, *args, **kwargs) if hook else call(*args, **kwargs)


def with_first(result: Any, hidden: mx.array) -> Any:
    """Replace the hidden state in what a block gives."""
    return trees.with_leaves(result, [hidden, *trees.leaves(result)[1:]])
