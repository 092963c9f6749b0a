"""The stage that lets 16-bit weights learn without master copies.

Note [Rows in place]
An update in float32 holds tens of bytes for each entry that it works on. So few entries are
evaluated at a time, and a large weight is updated some rows at a time, each run of rows written
over the old ones. That needs an optimizer that is known to treat each entry by itself; any other
gets whole weights. The result is the same however the rows are cut.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import Optimizer

from ... import trees
from ..._mlx.handles import alias, node_id
from ...modules.slots import Slot
from ...modules.ties import Weights
from ...norms import entries_to_widen
from ...optimizers import Adam8bit
from ...optimizers.rounding import Rounder
from ...precision import is_half, widen
from ..transaction import Transaction
from .chain import Milestones, Optimize, Rescale, Stage, Update
from .state import arrays_in, innermost_optimizers, is_from_mlx, state_slots

_BYTES_AN_ENTRY = 60
"""Measured for AdamW without fused kernels. With them it is half."""

_ENTRYWISE = {"SGD", "RMSprop", "Adagrad", "AdaDelta", "Adam", "AdamW", "Adamax", "Lion"}


class _State(NamedTuple):
    """What one optimizer keeps for one place of a weight."""

    optimizer: Optimizer
    place: str
    path: str
    slot: Slot

    def replace(self, fn: Callable[[str, mx.array], mx.array]) -> None:
        """Put ``fn(label, array)`` in the place of each array."""
        _replace(fn, f"state {self.path}", self.slot)

    def arrays(self) -> Weights:
        """Give the arrays by their labels."""
        named = trees.named_leaves(self.slot.get(), f"state {self.path}")
        return {label: x for label, x in named if isinstance(x, mx.array)}


class RoundStochastically(Stage):
    """Has the optimizer work in float32, and rounds the weights and their state to 16 bits again.

    See Note [Stochastic rounding]. The seed is the optimizer's count of steps, so ranks, resumed
    runs and new step functions agree. ``traced`` counts for an optimizer that does not. The weights
    of an 8-bit optimizer are left to it, since it carries what rounding loses.
    """

    dtypes = (mx.bfloat16, mx.float16)

    def __init__(self, optimize: Optimize, rescales: Sequence[Rescale]) -> None:
        self._optimize, self._rescales = optimize, rescales
        self.traced = {"uncounted": mx.array(0, mx.uint32)}
        self._milestones: Milestones = {}
        is_lean = (_is_entrywise(x) or isinstance(x, Adam8bit) for x in self._optimizers())
        self.temporaries = 0 if all(is_lean) else 2

    def prepare(self, norm: float, undo: Transaction) -> list[int]:
        return [id(each.state) for each in self._optimizers()]

    def init(self, weights: Weights, undo: Transaction) -> None:
        """Keep float16 state in bfloat16, since gradients and their squares need its range.

        What does not start at 0, such as a copy of the weight, needs the precision more.
        """
        for name, states in self._states(weights).items():
            for state in states:
                fresh: dict[str, Any] = {}
                if weights[name].dtype == mx.float16 and not is_from_mlx(state.optimizer):
                    with suppress(NotImplementedError):
                        state.optimizer.init_single(alias(weights[name]), fresh)
                start = state._replace(slot=Slot([fresh], 0)).arrays()
                state.replace(partial(_with_full_range, start))

    def update(self, rest: Update, gradients: Weights, weights: Weights) -> Weights:
        states, steps = self._states(weights), self._steps()
        old: Weights = {}
        wide: Weights = {}

        def widened(label: str, x: mx.array) -> mx.array:
            if not is_half(x):
                return x
            old[label], wide[label] = x, widen(x)
            return alias(wide[label])

        def rounded(label: str, x: mx.array) -> mx.array:
            if label in by_rows:
                return by_rows[label]
            if label not in old or x.dtype != mx.float32:
                return x
            is_untouched = node_id(x) == node_id(wide[label])
            return old[label] if is_untouched else rounder(label, x, old[label].dtype)

        for own in states.values():
            for state in own:
                state.replace(widened)
        new = rest(gradients, weights | {name: widened(name, weights[name]) for name in states})
        if list(map(node_id, steps)) == list(map(node_id, self._steps())):
            self.traced["uncounted"] = self.traced["uncounted"] + 1
        rounder = Rounder(sum(steps, self.traced["uncounted"]), old)
        entries = entries_to_widen(sum(x.size for x in weights.values()))
        self._milestones = {name: [] for name in states}
        for name, own in self._states(weights).items():
            by_rows: Weights = {}
            if weights[name].size >= 2 * entries and _can_cut(own, old):
                by_rows = self._update_rows(name, gradients[name], own, old, rounder, entries)
            new[name] = rounded(name, new[name])
            for state in own:
                state.replace(rounded)
            self._milestones[name].append([new[name], *trees.leaves([s.arrays() for s in own])])
        return new

    def row_bytes(self, sizes: dict[str, int]) -> int:
        if all(isinstance(each, Adam8bit) for each in self._optimizers()):
            return 0
        most = 2 * entries_to_widen(sum(sizes.values()))
        return _BYTES_AN_ENTRY * min(max(sizes.values(), default=0), most)

    def take_milestones(self) -> Milestones:
        taken, self._milestones = self._milestones, {}
        return taken

    def saved(self) -> dict[str, Any]:
        return {"uncounted_steps": self.traced["uncounted"].item()}

    def load(self, fields: dict[str, Any], undo: Transaction) -> None:
        undo.protect(partial(self.traced.update, dict(self.traced)))
        self.traced["uncounted"] = mx.array(fields.get("uncounted_steps", 0), mx.uint32)

    def _update_rows(
        self,
        name: str,
        gradient: mx.array,
        states: list[_State],
        old: Weights,
        rounder: Rounder,
        entries: int,
    ) -> Weights:
        """Give a weight and its state anew, by label. See Note [Rows in place].

        The optimizer has by now counted this step, and set its learning rate.
        """
        labels = [name, *(label for state in states for label in state.arrays())]
        whole = {label: alias(old[label]) for label in labels}
        count = math.ceil(len(gradient) / (gradient.size // entries))
        for start in range(0, len(gradient), count):
            rows = slice(start, start + count)
            g, before = gradient[rows], {label: widen(x[rows]) for label, x in whole.items()}
            for stage in self._rescales:
                g = stage.rescaled(g)
            after: Weights = {}
            for state in states:
                keys = dict(zip(state.slot.owner[state.slot.key], state.arrays(), strict=True))
                own = {key: before[label] for key, label in keys.items()}
                after[state.place] = state.optimizer.apply_single(
                    alias(widen(g)), before[name], own
                )
                after |= {label: own[key] for key, label in keys.items()}
            self._milestones[name].append([])
            for label in labels:
                if after[label] is not before[label]:
                    whole[label][rows] = new = rounder(label, after[label], old[label].dtype, start)
                    self._milestones[name][-1].append(new)
        return whole

    def _states(self, weights: Weights) -> dict[str, list[_State]]:
        """Give the state of each 16-bit weight that has no carry, for all its places."""
        names, every = (
            self._optimize.trainable().names,
            arrays_in(self._optimize.model.parameters()),
        )
        found: dict[str, list[_State]] = {name: [] for name, x in weights.items() if is_half(x)}
        for each in self._optimizers():
            for place, path, slot in state_slots(each.state, every):
                if names.get(place) in found:
                    found[names[place]].append(_State(each, place, path, slot))
        return {
            name: own
            for name, own in found.items()
            if not any(s.place == name and isinstance(s.optimizer, Adam8bit) for s in own)
        }

    def _optimizers(self) -> list[Optimizer]:
        return innermost_optimizers(self._optimize.traced)

    def _steps(self) -> list[mx.array]:
        counts = [each.state.get("step") for each in self._optimizers()]
        return [alias(x) for x in counts if isinstance(x, mx.array)]


def _is_entrywise(optimizer: Optimizer) -> bool:
    return is_from_mlx(optimizer) and type(optimizer).__name__ in _ENTRYWISE


def _can_cut(states: list[_State], halves: Weights) -> bool:
    return bool(states) and all(
        _is_entrywise(state.optimizer) and state.arrays().keys() <= halves.keys()
        for state in states
    )


def _with_full_range(start: Weights, label: str, x: mx.array) -> mx.array:
    if x.dtype != mx.float16 or (label in start and start[label].any()):
        return x
    return x.astype(mx.bfloat16)


def _replace(fn: Callable[[str, mx.array], mx.array], path: str, slot: Slot) -> None:
    """Replace each array under ``slot``, in the dicts and lists that hold it now."""
    node: Any = slot.get()
    if isinstance(node, mx.array):
        slot.set(fn(path, node))
    elif trees.is_branch(node):
        owner = list(node) if isinstance(node, tuple) else node
        for key, _ in list(trees.children(owner)):
            _replace(fn, trees.join(path, key), Slot(owner, key))
        slot.set(trees.with_children(node, owner) if isinstance(node, tuple) else node)
