"""Learning how a loss calls its blocks, from a trace in which each block has a cheap stand-in."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import node_id
from .._mlx.nodes import passthrough
from .._mlx.tracing import count_operations, is_traced
from ..modules.hooks import plain_class
from ..precision import float64_safe, is_float
from ..state.boundary import Opaque
from .ways import BlockCall


@dataclass
class Seen:
    """One call of a block.

    Attributes:
        traced: For each leaf of the arguments, whether it needs a gradient.
        depth: The calls that it depends on. Calls of one depth may run side by side.
        follows: Whether its input is the result of the call before, which nothing else uses.
    """

    call: BlockCall
    traced: list[bool]
    depth: int
    follows: bool

    def kind(self) -> Hashable:
        """Tell calls apart by their blocks' classes, settings and shapes, and their arguments."""
        it = self.call
        modules = [
            (
                plain_class(m),
                [(k, v) for k, v in vars(m).items() if "idx" not in k and _is_plain(v)],
            )
            for m in it.block.modules()
        ]
        held = [it.block.parameters(), it.block.trainable_parameters(), it.args, it.kwargs]
        leaves = [(path, _outline(x)) for path, x in trees.named_leaves(held)]
        return repr([modules, leaves, self.traced, it.stream])


class Calls(Opaque):
    """Notes the calls of one differentiated trace."""

    def __init__(self) -> None:
        self.seen: list[Seen] = []
        self._last: dict[int, tuple[mx.array, mx.array]] = {}

    def note(self, it: BlockCall) -> Any:
        """Stand in for a call. Only uses of its result other than the next call pass its tap."""
        leaves = trees.leaves([it.args, it.kwargs])
        traced = [is_float(x) and is_traced(x) for x in leaves]
        own = {node_id(x) for x, needs in zip(leaves, traced, strict=True) if needs}
        arrays = [x for x in leaves if isinstance(x, mx.array)]
        follows = bool(own) and own <= self._last.keys()
        depth = self.seen[-1].depth + 1 if follows else count_operations("ArcCosh", arrays)
        self.seen.append(Seen(it, traced, depth, follows))
        result = stand_in(it, [self._last.get(node_id(x), (x, x))[1] for x in arrays])
        self._last = {}
        return trees.map_leaves(partial(self._tapped, len(self.seen)), result)

    def _tapped(self, following: int, result: Any) -> Any:
        if not is_float(result):
            return result
        tapped = passthrough([result, partial(self._note_other_use, following)])[0]
        self._last[node_id(tapped)] = tapped, result
        return tapped

    def _note_other_use(self, following: int) -> None:
        for seen in self.seen[following : following + 1]:
            seen.follows = False


def link_weights(block: nn.Module) -> list[mx.array]:
    """Give the one small weight, if any, to which a block's stand-in passes a gradient."""
    return sorted(trees.leaves(block.trainable_parameters()), key=lambda x: x.size)[:1]


@float64_safe
def stand_in(it: BlockCall, inputs: list[Any] | None = None) -> Any:
    """Give ones like the call's result. They pass a gradient, and hold one rare operation."""
    sources = filter(is_float, inputs or trees.leaves([it.args, it.kwargs]))
    terms = (x.sum() * 0 for x in [*sources, *link_weights(it.block)])
    link = sum(terms, 1 + mx.arccosh(mx.array(1.0)))

    def like(y: Any) -> Any:
        if not isinstance(y, mx.array):
            return y
        return mx.full(y.shape, link, y.dtype) if is_float(y) else mx.zeros_like(y)

    return trees.map_leaves(like, it.call(*it.args, **it.kwargs))


def _outline(leaf: Any) -> Any:
    if isinstance(leaf, mx.array):
        return leaf.shape, leaf.dtype
    return leaf if _is_plain(leaf) else type(leaf)


def _is_plain(value: Any) -> bool:
    return isinstance(value, (int, str, tuple)) and all(
        isinstance(leaf, (int, str)) for leaf in trees.leaves(value)
    )
