"""A model's weights by name, where one array under two names is one weight."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..precision import float64_safe

Weights = dict[str, mx.array]


def trainable_weights(model: nn.Module) -> Weights:
    """Give each trainable array once, in the model's order, under the least of its names."""
    found: dict[int, tuple[str, mx.array]] = {}
    for name, array in trees.named_leaves(model.trainable_parameters()):
        found[id(array)] = min(name, found.get(id(array), (name,))[0]), array
    weights = dict(found.values())
    if len(weights) != len(found):
        raise ValueError(
            "[make_train_step] Two parameters have the same dotted name, so their weights could "
            "not be saved either. Rename the dict key that holds a dot."
        )
    return weights


def replace_weights(tree: Any, weights: Weights, values: Weights) -> Any:
    """Copy a tree of parameters, with the entry of ``values`` wherever a weight stands."""
    replacements = {id(array): values[name] for name, array in weights.items()}
    return trees.map_leaves(lambda array: replacements.get(id(array), array), tree)


class Ties:
    """Remembers which names share an array, since ``load_weights`` and ``set_dtype`` part them."""

    def __init__(self, model: nn.Module) -> None:
        self._groups: list[list[str]] = []
        self.retie(model)

    def retie(self, model: nn.Module) -> None:
        """Tie again what was tied and still has equal values, and note the present ties."""
        params = model.parameters()
        arrays = dict(trees.named_leaves(params))
        parted = {
            id(arrays[name]): arrays[first]
            for first, *others in self._groups
            for name in others
            if first in arrays and name in arrays and _are_copies(arrays[first], arrays[name])
        }
        if parted:
            model.update(trees.map_leaves(lambda array: parted.get(id(array), array), params))
        names: dict[int, list[str]] = {}
        for name, array in arrays.items():
            names.setdefault(id(parted.get(id(array), array)), []).append(name)
        self._groups = [group for group in names.values() if len(group) > 1]


@float64_safe
def _are_copies(one: mx.array, other: mx.array) -> bool:
    return one is not other and one.dtype == other.dtype and bool(mx.array_equal(one, other))
