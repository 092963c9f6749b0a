"""Checking the arguments that the train and the eval step share."""

from collections.abc import Callable
from typing import Any

import mlx.nn as nn
from mlx.optimizers import Optimizer

_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "model": (lambda x: isinstance(x, nn.Module), "an mlx.nn.Module"),
    "loss_fn": (callable, "a function of (model, *batch)"),
    "optimizer": (lambda x: isinstance(x, Optimizer), "an optimizer instance"),
    "averager": (lambda x: callable(x) or not x, "a GradientAverager or False"),
}


def require_kinds(who: str, **arguments: Any) -> None:
    """Raise unless each argument is of the kind that its name calls for."""
    for name, value in arguments.items():
        fits, wanted = _KINDS[name]
        if not fits(value):
            raise TypeError(f"{who} {name} must be {wanted}, but is {type(value).__name__}.")
