"""A model's trainable weights by name, where several names may stand for one weight."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..precision import float64_safe
from .slots import array_slots, holds_an_array_twice, slots_for

Weights = dict[str, mx.array]


class Trainable:
    """The trainable weights of a model at one moment.

    Note [Ties]
    A module that is used twice holds each weight once. With ``tied``, one array in two trainable
    places is one weight too. A frozen place never takes part: MLX's way to copy a model shares
    the arrays. For the same reason, a step that is not told refuses a module that is shared whole.

    Attributes:
        weights: Each weight once, in the model's order, under the least of its names.
        names: That name, for the name of each place.
    """

    def __init__(self, model: nn.Module, tied: bool) -> None:
        self._tree = model.trainable_parameters()
        named = list(trees.named_leaves(self._tree))
        if len(dict(named)) != len(named):
            raise ValueError(
                "[make_train_step] Two parameters have the same dotted name, so their weights "
                "could not be saved either. Rename the dict key that holds a dot."
            )
        slots = slots_for(model, self._tree)
        identities = [id(s.get()) if tied else (id(s.owner), s.key) for s in slots]
        least: dict[Any, str] = {}
        for identity, (name, _) in zip(identities, named, strict=True):
            least[identity] = min(name, least.get(identity, name))
        self.names = {name: least[i] for i, (name, _) in zip(identities, named, strict=True)}
        self.weights: Weights = {self.names[place]: x for place, x in named}

    def tree_of(self, values: Weights) -> Any:
        """Make a tree like the trainable parameters, with each weight's value in all its places."""
        return trees.with_leaves(self._tree, [values[name] for name in self.names.values()])


class Ties:
    """Remembers which names share an array, since ``load_weights`` and ``set_dtype`` part them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.note()

    @property
    def has_any(self) -> bool:
        """Whether some names shared an array at the last look."""
        return bool(self._groups)

    def note(self) -> None:
        """Take the present ties as the true ones."""
        self._groups: list[list[str]] = []
        self.retie()

    def retie(self) -> None:
        """Tie again what was tied and still has equal values, and note the present ties."""
        if not self._groups and not holds_an_array_twice(self._model):
            return
        slots = array_slots(self._model)
        for first, *others in self._groups:
            for name in others:
                if {first, name} <= slots.keys() and _are_copies(
                    slots[first].get(), slots[name].get()
                ):
                    slots[name].set(slots[first].get())
        names: dict[int, list[str]] = {}
        for name, slot in slots.items():
            names.setdefault(id(slot.get()), []).append(name)
        self._groups = [group for group in names.values() if len(group) > 1]


@float64_safe
def _are_copies(one: mx.array, other: mx.array) -> bool:
    return one is not other and one.dtype == other.dtype and bool(mx.array_equal(one, other))
