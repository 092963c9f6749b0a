"""The stage that keeps float32 copies of 16-bit weights."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import mlx.core as mx

from ... import trees
from ..._mlx.handles import alias, node_id
from ...modules.slots import Slot
from ...modules.ties import Weights
from ...precision import is_half, widen
from ..transaction import Transaction
from .chain import Optimize, Stage, Update
from .state import SHARED, arrays_in


class MasterWeights(Stage):
    """Has the optimizer update float32 copies of the 16-bit weights, with float32 state.

    A weight that anything but a step writes replaces its copy. But a write after each step, such as
    clipping, would then undo all that the copy gathers. So from the second step in a row, only the
    entries that were changed are replaced.
    """

    temporaries = 1

    def __init__(self, optimize: Optimize) -> None:
        self._model, self._optimize = optimize.model, optimize
        self.traced = self._copies = dict[str, mx.array]()
        self._writes: dict[str, int] = {}  # 0 if written since the last step, 1 if before it.
        self._rounded: Weights = {}

    def init(self, weights: Weights, undo: Transaction) -> None:
        self._protect(undo)
        halves = {n: widen(x) for n, x in weights.items() if is_half(x) and n not in self._copies}
        self._copies.update(halves)
        for name, _, slot in self._optimize.slots():
            if name != SHARED and any(map(is_half, arrays_in(slot.get()).values())):
                slot.set(trees.map_leaves(_widened, slot.get()))

    def prepare(self, norm: float, undo: Transaction) -> Any:
        self._protect(undo)
        self._take_writes()
        self._rounded, self._writes = {}, {name: 1 for name, age in self._writes.items() if not age}
        return [(x.shape, x.dtype) for x in trees.leaves(self._model.parameters())]

    def update(self, rest: Update, gradients: Weights, weights: Weights) -> Weights:
        wide = {n: self._copies.get(n, widen(x)) if is_half(x) else x for n, x in weights.items()}
        new = rest(gradients, wide)
        self._copies.update({name: new[name] for name in weights if name in self._copies})
        return new

    def end(self, norm: float, is_updated: bool) -> None:
        if is_updated:
            self._note_weights()

    def slots(self) -> Iterator[tuple[str, str, Slot]]:
        return ((n, f"the master copy of {n}", Slot(self._copies, n)) for n in list(self._copies))

    def saved(self) -> dict[str, Any]:
        self._take_writes()
        return {"masters": self._copies, "writes": self._writes}

    def load(self, fields: dict[str, Any], undo: Transaction) -> None:
        self._protect(undo)
        self._put(fields.pop("masters"), fields.pop("writes"), {})
        self._note_weights()

    def _note_weights(self) -> None:
        """Take the model's present weights to be the rounded copies."""
        weights = trees.named_leaves(self._model.parameters())
        self._rounded = {name: alias(x) for name, x in weights if name in self._copies}

    def _take_writes(self) -> None:
        """Bring the copies up to date with the model."""
        weights = arrays_in(self._model.parameters())
        for name, copy in list(self._copies.items()):
            weight, rounded = weights.get(name), self._rounded.get(name)
            if weight is None or not is_half(weight) or weight.shape != copy.shape:
                del self._copies[name]
            elif rounded is None or node_id(rounded) != node_id(weight):
                is_kept = (copy.astype(weight.dtype) == weight) & (self._writes.get(name) == 1)
                self._copies[name], self._writes[name] = mx.where(is_kept, copy, weight), 0
        self._note_weights()

    def _protect(self, undo: Transaction) -> None:
        undo.protect(partial(self._put, dict(self._copies), dict(self._writes), self._rounded))

    def _put(self, copies: Weights, writes: dict[str, int], rounded: Weights) -> None:
        self._copies.clear()
        self._copies.update(copies)
        self._writes, self._rounded = writes, rounded


def _widened(leaf: Any) -> Any:
    return widen(leaf) if isinstance(leaf, mx.array) and is_half(leaf) else leaf
