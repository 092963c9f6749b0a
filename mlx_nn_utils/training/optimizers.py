"""Looking into an optimizer."""

from collections.abc import Collection, Container, Iterator
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from ..modules.slots import Slot, array_slots
from ..state.snapshot import snapshot_of_call

_LEAST_EPS = 1e-12
_COUNTS = ("step", "ns_steps")


def settings_of(optimizer: Optimizer) -> Iterator[tuple[Optimizer, str, list[float]]]:
    """Give the numbers that each part of an optimizer works with, beside its state per weight."""
    for each in optimizers_in(optimizer):
        settings = {name: value for name, value in vars(each).items() if not name.startswith("_")}
        settings |= {name: x for name, x in each.state.items() if not trees.is_branch(x)}
        for name, value in settings.items():
            numbers = [x.item() if getattr(x, "size", 0) == 1 else x for x in trees.leaves(value)]
            if all(isinstance(number, (int, float)) for number in numbers):
                yield each, name, numbers


def describe_settings(optimizer: Optimizer) -> list[tuple[str, str]]:
    """Word the settings, for the ranks to compare."""
    return [
        (f"{type(each).__name__}'s {name}", ", ".join(f"{number:.9g}" for number in numbers))
        for each, name, numbers in settings_of(optimizer)
    ]


def is_tame(optimizer: Optimizer) -> bool:
    """Tell whether finite state and a finite gradient norm must give a finite float32 update.

    That holds for MLX's own optimizers when each rate and decay is below 1, and no eps is tiny: a
    gradient is then below 2e19, and is at most divided by eps.
    """
    return all(
        type(each).__module__.startswith("mlx.") for each in optimizers_in(optimizer)
    ) and all(
        isinstance(number, bool) or (_LEAST_EPS if name == "eps" else 0) <= number < 1
        for _, name, numbers in settings_of(optimizer)
        if name not in _COUNTS
        for number in numbers
    )


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """List an optimizer and those that it is made of."""
    parts = [
        x for x in trees.leaves(getattr(optimizer, "optimizers", [])) if isinstance(x, Optimizer)
    ]
    return [optimizer, *(inner for part in parts for inner in optimizers_in(part))]


def innermost_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """List the optimizers that hold the state themselves."""
    return [each for each in optimizers_in(optimizer) if len(optimizers_in(each)) == 1]


def weight_of(path: str, weights: Container[str]) -> str:
    """Give the weight that a path in an optimizer's state belongs to; "" if it belongs to none."""
    owner = path.rpartition(".")[0]
    while owner and owner not in weights:
        owner = owner.partition(".")[2]
    return owner


def state_slots(optimizer: Optimizer, model: nn.Module) -> dict[str, dict[str, Slot]]:
    """Group the arrays of an optimizer's state by their weight's name, and then by path."""
    weights = dict(trees.named_leaves(model.parameters()))
    state: Any = optimizer.state
    groups: dict[str, dict[str, Slot]] = {}
    for path, slot in array_slots(state).items():
        groups.setdefault(weight_of(path, weights), {})[path] = slot
    return groups


def drop_state(optimizer: Optimizer, model: nn.Module, names: Container[str]) -> None:
    """Take the state of some weights out of the optimizer."""
    for name, slots in state_slots(optimizer, model).items():
        for owner, key in slots.values() if name in names else ():
            del owner[key]


def add_missing_state(optimizer: Optimizer, model: nn.Module, dropped: Collection[str]) -> None:
    """Give the optimizer state for each trainable or ``dropped`` weight that has none."""
    params, trainable = model.parameters(), model.trainable_parameters()
    named, wanted = dict(trees.named_leaves(params)), dict(trees.named_leaves(trainable)).keys()
    known = {*dropped, *(weight_of(path, named) for path, _ in trees.named_leaves(optimizer.state))}
    frozen_since = known - {"", *wanted}
    if frozen_since:  # A MultiOptimizer fails unless it is shown these too.
        shown: list[Any] = [
            x if name in wanted or name in frozen_since else {} for name, x in named.items()
        ]
        trainable = trees.with_leaves(params, shown)
    optimizer.init(trainable)


def fresh_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Give the state that the optimizer would start the trainable weights with, by path."""
    before = snapshot_of_call(optimizer)
    try:
        for each in innermost_optimizers(optimizer):
            each.state = {k: v for k, v in each.state.items() if not trees.is_branch(v)}
        optimizer.init(model.trainable_parameters())
        return dict(trees.named_leaves(optimizer.state))
    finally:
        before.restore()
