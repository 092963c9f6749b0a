"""The places in which modules hold their arrays."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

OUTSIDE = "(outside)"
"""The path under which modules stand that a loss reaches beside its model."""


class Slot(NamedTuple):
    """One item of a module, dict or list."""

    owner: Any
    key: Any

    def get(self) -> mx.array:
        """Give the array that is there now."""
        array: mx.array = self.owner[self.key]
        return array

    def set(self, array: mx.array) -> None:
        """Put another array there."""
        self.owner[self.key] = array


def array_slots(model: nn.Module, reached: Iterable[nn.Module] = ()) -> dict[str, Slot]:
    """Give the slots of ``model``, then those of the other ``reached`` modules, by path.

    A module that is used twice has its slots once.
    """
    slots: dict[str, Slot] = {}
    seen: set[int] = set()
    _collect(model, "", slots, seen)
    for i, module in enumerate(m for m in reached if id(m) not in seen):
        _collect(module, f"{OUTSIDE}.{i}.", slots, seen)
    return slots


def _collect(owner: Any, prefix: str, slots: dict[str, Slot], seen: set[int]) -> None:
    seen.add(id(owner))
    for key, value in dict.items(owner) if isinstance(owner, dict) else enumerate(owner):
        if isinstance(value, mx.array):
            slots[f"{prefix}{key}"] = Slot(owner, key)
        elif isinstance(value, (dict, list)) and not (id(value) in seen or is_hidden(owner, key)):
            _collect(value, f"{prefix}{key}.", slots, seen)


def holds_an_array_twice(model: nn.Module) -> bool:
    """Tell quickly whether two slots may hold one array."""
    queue: list[Any] = [model]
    seen: set[int] = set()
    for node in queue:
        if isinstance(node, (mx.array, dict, list)) and id(node) in seen:
            return True
        seen.add(id(node))
        if isinstance(node, nn.Module):
            queue += [value for key, value in dict.items(node) if key[:1] != "_"]
        elif isinstance(node, (dict, list)):
            queue += node.values() if isinstance(node, dict) else node
    return False


def is_hidden(owner: Any, key: Any) -> bool:
    """Tell whether an underscore hides an item from ``parameters()``."""
    return isinstance(owner, nn.Module) and key.startswith("_")


def slots_for(owner: Any, params: Any) -> list[Slot]:
    """Give the slot of each array in a tree of parameters, in the order of its leaves."""
    found = []
    for key, value in params.items() if isinstance(params, dict) else enumerate(params):
        found += [Slot(owner, key)] if isinstance(value, mx.array) else slots_for(owner[key], value)
    return found


def own_arrays(module: nn.Module) -> list[tuple[mx.array, bool]]:
    """List the arrays that ``module`` holds directly, each with whether it is trainable."""
    return [
        (value, bool(module.trainable_parameter_filter(module, key, value)))
        for key, value in dict.items(module)
        if isinstance(value, mx.array)
    ]
