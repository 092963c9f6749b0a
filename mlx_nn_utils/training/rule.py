"""Applying the optimizer, and evaluating nothing. Both ways of updating build on it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from ..modules.ties import Trainable, Weights
from ..precision import is_float, widen
from ..state.boundary import Opaque
from ..state.snapshot import Snapshot, snapshot_of_call
from .advice import Advice
from .compiled import Compiled, Eager
from .masters import Masters, is_half
from .norm import in_parts, sum_of_all
from .optimizers import add_missing_state, drop_state, innermost_optimizers, is_tame, state_slots
from .shards import Shards
from .transaction import Transaction


class Made(NamedTuple):
    """What is known of an update's new values before they are evaluated."""

    sums: list[mx.array]
    """They are finite if all the values are."""
    size: int
    has_full_range: bool
    """All are float32 or bfloat16."""


@dataclass(eq=False, repr=False)
class Rule(Opaque):
    """Puts new, unevaluated values into the model, the optimizer and the master copies."""

    model: nn.Module
    optimizer: Optimizer
    tied: bool
    masters: Masters | None
    shards: Shards | None
    compile: bool
    advice: Advice

    def __post_init__(self) -> None:
        copies = self.masters.copies if self.masters else None
        self._subjects = self.model, self.optimizer, self.tied, copies
        apply = partial(_apply, *self._subjects)
        self._call = (Compiled if self.compile else Eager)(apply, self.advice)
        self._initialised: frozenset[str] = frozenset()
        self._state_ids: list[int] = []

    def prepare(self, names: Collection[str], undo: Transaction) -> None:
        """Make the state that the weights of these names lack."""
        if self.masters:
            self.masters.begin(Trainable(self.model, self.tied).weights, undo)
            for name in self._foreign:
                self.masters.copies.pop(name, None)
        self._prepared = frozenset(names)
        # An optimizer makes state by itself only once, not for weights that are unfrozen later.
        if self._initialised >= self._prepared:
            return
        undo.protect(snapshot_of_call(self.optimizer).restore)
        if not any(state_slots(self.optimizer, self.model)):
            undo.protect(partial(setattr, self, "_state_ids", self._state_ids))
            self._state_ids = _state_ids(self.optimizer)
        add_missing_state(self.optimizer, self.model, self._foreign)
        drop_state(self.optimizer, self.model, self._foreign)
        for name, slots in state_slots(self.optimizer, self.model).items() if self.masters else ():
            for slot in slots.values():
                if name and is_half(slot.get()):
                    slot.set(widen(slot.get()))

    def run(self, gradients: Weights, scale: Any, undo: Transaction) -> tuple[Snapshot, Made]:
        """Apply ``gradients`` times ``scale``, if there is one. The snapshot leads back."""
        states: list[Snapshot] = []

        def protect(state: Snapshot) -> None:
            undo.protect(state.restore)
            states.append(state)

        made = self._call(self._foreign, gradients, scale, before=protect)
        return states[0], made

    def may_fail(self, made: Made) -> bool:
        """Tell whether gradients of a finite norm could give a value that is not finite."""
        has_own_state = self._state_ids == _state_ids(self.optimizer)
        return not (made.has_full_range and has_own_state and is_tame(self.optimizer))

    def arrays(self) -> dict[str, Weights]:
        """Give the handles of all that an update writes: by weight, then by a label."""
        return _updated_arrays(*self._subjects)

    def all_state(self) -> list[Any]:
        """Give what to evaluate at the end."""
        return [self.model.state, self.optimizer.state, self._subjects[-1] or {}]

    def note_done(self) -> None:
        """Take the present values as those that a completed step has left."""
        self._initialised, self._state_ids = self._prepared, _state_ids(self.optimizer)
        if self.masters:
            self.masters.note_weights()

    def forget(self) -> None:
        """Expect nothing of the optimizer's state, which has been replaced."""
        self._initialised, self._state_ids = frozenset(), []

    @property
    def _foreign(self) -> frozenset[str]:
        return self.shards.foreign if self.shards else frozenset()


def _apply(
    model: nn.Module,
    optimizer: Optimizer,
    tied: bool,
    copies: Weights | None,
    foreign: frozenset[str],
    gradients: Weights,
    scale: mx.array | None,
) -> Made:
    """Update. The optimizer sees the whole tree, but what it makes for ``foreign`` is dropped."""
    trainable = Trainable(model, tied)
    old = shown = trainable.weights
    if copies is not None:
        shown = {n: copies.get(n, widen(x)) if is_half(x) else x for n, x in old.items()}
        model.update(trainable.tree_of(shown))
    if foreign:
        add_missing_state(optimizer, model, foreign)
    scaled = {
        n: (g if scale is None else g * scale).astype(shown[n].dtype) for n, g in gradients.items()
    }
    optimizer.update(model, trainable.tree_of(scaled))
    new = dict(trees.named_leaves(model.trainable_parameters()))
    if copies:
        copies.update({name: new[name] for name in old if name in copies})
    if foreign:
        drop_state(optimizer, model, foreign)
    # State of a wider dtype would widen the weight.
    new = {n: x if n in foreign else new[n].astype(x.dtype) for n, x in old.items()}
    model.update(trainable.tree_of(new))
    return _made(
        [list(g.values()) for g in _updated_arrays(model, optimizer, tied, copies).values()]
    )


def _made(groups: list[list[mx.array]]) -> Made:
    groups = [group for group in groups if group]
    parts = in_parts([sum(x.size for x in group) for group in groups])
    arrays = [x for group in groups for x in group]
    return Made(
        [sum_of_all([x for i in part for x in groups[i]], lambda x: x) for part in parts],
        sum(x.nbytes for x in arrays),
        all(x.dtype in (mx.float32, mx.bfloat16) for x in arrays),
    )


def _updated_arrays(
    model: nn.Module, optimizer: Optimizer, tied: bool, copies: Weights | None
) -> dict[str, Weights]:
    """Group each weight with its state, which one evaluation makes together. The rest is ""."""
    trainable = Trainable(model, tied)
    groups: dict[str, Weights] = {"": {}, **{n: {n: x} for n, x in trainable.weights.items()}}
    for name, x in (copies or {}).items():
        groups[trainable.names.get(name, "")][f"the master copy of {name}"] = x
    for name, slots in state_slots(optimizer, model).items():
        labelled = {f"the optimizer's {path}": slot.get() for path, slot in slots.items()}
        groups[trainable.names.get(name, "")] |= labelled
    return {n: {k: x for k, x in group.items() if is_float(x)} for n, group in groups.items()}


def _state_ids(optimizer: Optimizer) -> list[int]:
    return [id(each.state) for each in innermost_optimizers(optimizer)]
