"""What is kept for each weight, and how to find it in an optimizer."""

from collections.abc import Collection, Container, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import MultiOptimizer, Optimizer

from ... import trees
from ..._mlx.handles import alias
from ...modules.slots import Slot
from ...modules.ties import Weights
from ...optimizers import Adam8bit, AdamW8bit
from ...state.snapshot import snapshot_of_call

SHARED = ""
"""The name under which state stands that belongs to no one weight."""

_LEAST_EPS = 1e-12
_COUNTS = ("step", "ns_steps")


class ParamState(dict[str, Slot]):
    """The places of all that is kept for one weight, by label. Each may hold any tree."""

    def values_now(self) -> dict[str, Any]:
        """Copy the trees, in a way that no later write changes. What is tied stays tied."""
        copies: dict[int, mx.array] = {}

        def copy(x: Any) -> Any:
            return copies.setdefault(id(x), alias(x)) if isinstance(x, mx.array) else x

        return {label: trees.map_leaves(copy, slot.get()) for label, slot in self.items()}

    def restore(self, values: dict[str, Any]) -> None:
        """Put such a copy back."""
        for label in self.keys() & values.keys():
            self[label].set(values[label])

    def drop(self) -> None:
        """Empty the places."""
        for slot in self.values():
            if isinstance(slot.get(), dict):
                slot.owner[slot.key] = {}
            else:
                del slot.owner[slot.key]

    def contents(self) -> list[Any]:
        """Give what the places hold."""
        return [slot.get() for slot in self.values()]

    def arrays(self) -> Weights:
        """Give the arrays, by label and path."""
        return arrays_in({label: slot.get() for label, slot in self.items()})

    @property
    def nbytes(self) -> int:
        """The size of the arrays."""
        return sum(x.nbytes for x in self.arrays().values())


def arrays_in(tree: Any) -> Weights:
    """Give the arrays of a tree by their paths."""
    return {path: x for path, x in trees.named_leaves(tree) if isinstance(x, mx.array)}


def held_arrays(model: nn.Module) -> list[mx.array]:
    """List the leaves of ``model.parameters()`` in any order, in a tenth of the time."""
    arrays, queue = list[mx.array](), list[Any]([model])
    for node in queue:
        if isinstance(node, nn.Module):
            for key, value in dict.items(node):
                if key[:1] != "_":
                    (arrays if isinstance(value, mx.array) else queue).append(value)
        elif isinstance(node, (dict, list)):
            queue += node.values() if isinstance(node, dict) else node
        elif isinstance(node, mx.array):
            arrays.append(node)
    return arrays


def weight_of(path: str, weights: Container[str]) -> str:
    """Give the weight that a path in an optimizer's state lies under, or else ``SHARED``.

    The state repeats the tree of the weights, though perhaps below some keys of its own.
    """
    keys = path.split(".")
    starts = (".".join(keys[:end]) for end in range(1, len(keys) + 1))
    return next(filter(None, (_weight_at(start, weights) for start in starts)), SHARED)


def _weight_at(path: str, weights: Container[str]) -> str:
    """Give the weight whose name ends ``path``, or else ``SHARED``."""
    while path and path not in weights:
        path = path.partition(".")[2]
    return path


def state_slots(
    node: Any, weights: Container[str], path: str = ""
) -> Iterator[tuple[str, str, Slot]]:
    """Give the weight, the path and the place of each weight's state, and of each shared value."""
    for key, child in trees.children(node):
        name = _weight_at(inner := trees.join(path, key), weights)
        if name == SHARED and trees.is_branch(child):
            yield from state_slots(child, weights, inner)
        elif not isinstance(node, tuple) or name != SHARED:
            yield name, inner, Slot(node, key)


def add_missing_state(optimizer: Optimizer, model: nn.Module, dropped: Collection[str]) -> None:
    """Give the optimizer state for each trainable or ``dropped`` weight that has none."""
    params, trainable = model.parameters(), model.trainable_parameters()
    named, wanted = arrays_in(params), arrays_in(trainable).keys()
    known = {name for name, _, _ in state_slots(optimizer.state, named)}
    if frozen_since := {*dropped, *known} - {SHARED, *wanted}:
        # A MultiOptimizer fails unless it is shown these too.
        shown = frozen_since | wanted
        trainable = trees.with_leaves(params, [x if n in shown else {} for n, x in named.items()])
    optimizer.init(trainable)


def fresh_state(optimizer: Optimizer, model: nn.Module) -> Weights:
    """Give the arrays that the optimizer would start the trainable weights with, by path."""
    before = snapshot_of_call(optimizer)
    try:
        for each in innermost_optimizers(optimizer):
            each.state = {k: v for k, v in each.state.items() if not trees.is_branch(v)}
        optimizer.init(model.trainable_parameters())
        return arrays_in(optimizer.state)
    finally:
        before.restore()


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """List an optimizer and those that it is made of."""
    parts = trees.leaves(getattr(optimizer, "optimizers", []))
    return [optimizer, *(x for p in parts if isinstance(p, Optimizer) for x in optimizers_in(p))]


def innermost_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """List the optimizers that hold the state themselves."""
    return [each for each in optimizers_in(optimizer) if len(optimizers_in(each)) == 1]


@contextmanager
def filtering_by(optimizer: Optimizer, weights: Any) -> Iterator[None]:
    """Show a MultiOptimizer's filters the dtypes of ``weights``, as when it made its state."""
    before = [(x, x.filters) for x in optimizers_in(optimizer) if isinstance(x, MultiOptimizer)]
    named = arrays_in(weights) if before else {}

    def ask(accepts: Any, path: str, gradient: mx.array) -> Any:
        return accepts(path, gradient.astype(named.get(path, gradient).dtype))

    try:
        for each, filters in before:
            each.filters = [partial(ask, accepts) for accepts in filters]
        yield
    finally:
        for each, filters in before:
            each.filters = filters


def settings_of(optimizer: Optimizer) -> Iterator[tuple[Optimizer, str, list[float]]]:
    """Give the numbers that each part of an optimizer works with, beside its state per weight."""
    for each in optimizers_in(optimizer):
        settings = {name: value for name, value in vars(each).items() if not name.startswith("_")}
        settings |= {name: x for name, x in each.state.items() if not trees.is_branch(x)}
        for name, value in settings.items():
            numbers = [x.item() if getattr(x, "size", 0) == 1 else x for x in trees.leaves(value)]
            if all(isinstance(number, (int, float)) for number in numbers):
                yield each, name, numbers


def stays_finite(optimizer: Optimizer) -> bool:
    """Tell whether finite state and a finite gradient norm must give a finite float32 update.

    That holds for MLX's own optimizers when each rate and decay is below 1, and no eps is tiny: a
    gradient is then below 2e19, and is at most divided by eps.
    """
    return all(map(_is_known, optimizers_in(optimizer))) and all(
        isinstance(number, bool) or (_LEAST_EPS if name == "eps" else 0) <= number < 1
        for _, name, numbers in settings_of(optimizer)
        if name not in _COUNTS
        for number in numbers
    )


def is_from_mlx(optimizer: Optimizer) -> bool:
    """Tell whether an optimizer is one of MLX's own, and no subclass."""
    return type(optimizer).__module__.startswith("mlx.")


def _is_known(optimizer: Any) -> bool:
    if type(optimizer) in (Adam8bit, AdamW8bit):
        # Only then is the ratio of the moments bounded, which they store.
        return bool(optimizer.betas[0] ** 2 < optimizer.betas[1])
    return is_from_mlx(optimizer)
