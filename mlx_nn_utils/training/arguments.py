"""Checking the arguments of the train and the eval step."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.optimizers import Optimizer

from ..rows import require_count
from .masters import has_float16
from .parted import Parted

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


def check_budget(who: str, budget: Any, policy: Any, parted: Parted) -> None:
    """Raise if a step cannot plan for ``budget``."""
    if isinstance(budget, bool) or not (
        isinstance(budget, numbers.Real) and 1 <= float(budget) < math.inf
    ):
        raise ValueError(
            f"{who} memory_budget must be a number of bytes, such as 6 * 2**30, but is {budget!r}."
        )
    if policy is not None:
        raise ValueError(f"{who} memory_budget chooses what to recompute. Leave remat_policy out.")
    if parted:
        raise ValueError(
            f"{who} memory_budget cannot plan for sharded layers, which all ranks must recompute "
            "alike. Pass remat_policy instead."
        )


_SWITCHES = ("update_in_backward", "master_weights", "shard_state")


class Options(NamedTuple):
    """The train step's options that must suit each other and the model."""

    micro_batches: int
    max_grad_norm: float | None
    update_in_backward: bool
    master_weights: bool
    shard_state: bool

    def check(self, who: str, model: nn.Module, parted: Parted, averages: bool) -> None:
        """Raise if an option is bad, or cannot go with another."""
        require_count(self.micro_batches, f"{who} micro_batches")
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, numbers.Real) and limit > 0):
            raise ValueError(f"{who} max_grad_norm must be above 0 or None, but is {limit!r}.")
        for name in _SWITCHES:
            if (value := getattr(self, name)) not in (True, False):
                raise TypeError(f"{who} {name} must be True or False, but is {value!r}.")
        parted.require_sum_scatter(who)
        if conflict := self._conflict_in_backward(parted) or self._conflict(parted, averages):
            raise ValueError(f"{who} {conflict}")
        self.check_dtypes(who, model)

    def check_dtypes(self, who: str, model: nn.Module) -> None:
        """Raise if the options do not suit the dtypes that the model has now."""
        if self.update_in_backward and self.master_weights and has_float16(model):
            raise ValueError(
                f"{who} update_in_backward cannot go with master_weights on a float16 model: an "
                "overflow of the scaled gradients must skip the whole update, and shows too late. "
                "Call model.set_dtype(mx.bfloat16), or leave one option out."
            )

    def facts(self) -> list[tuple[str, str]]:
        """Word the options that decide which exchanges the ranks make."""
        return [(name, str(bool(getattr(self, name)))) for name in _SWITCHES]

    def _conflict_in_backward(self, parted: Parted) -> str | None:
        causes = {
            "max_grad_norm, which needs all gradients first": self.max_grad_norm is not None,
            "micro_batches above 1, which need all gradients' sums first": self.micro_batches > 1,
            "shard_state, whose ranks keep their weights until all have the new": self.shard_state,
            "sharded layers, whose ranks could leave out different updates": bool(parted),
        }
        cause = next((text for text, holds in causes.items() if holds), None)
        if self.update_in_backward and cause:
            return f"update_in_backward cannot go with {cause}. Leave one of the two out."
        return None

    def _conflict(self, parted: Parted, averages: bool) -> str | None:
        if averages and parted.layers:
            return (
                f"The layer {next(iter(parted.layers))} is sharded, and averaging would mix its "
                "different parts. Pass averager=False."
            )
        if parted and self.shard_state:
            return "This model's layers are sharded, and so is their state. Leave shard_state out."
        if self.shard_state and not averages:
            return "shard_state needs the gradients of all ranks. Leave averager=False out."
        if averages and parted.wrappers and self.micro_batches > 1:
            return (
                "nn.fully_shard averages each micro-batch by itself, so they cannot be weighed. "
                "Pass micro_batches=1, or leave the model whole and pass shard_state=True."
            )
        return None
