"""The arguments of a step: checking them, and turning them into stages."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx.optimizers import Optimizer

from ..distributed.replicas import Replicas
from ..policies import Policy
from .update.chain import Clip, Optimize, Rescale, Stage
from .update.halves import RoundStochastically
from .update.loss_scale import Unscale
from .update.masters import MasterWeights
from .update.shards import Shard

SWITCHES = ("update_in_backward", "master_weights", "shard_state")


def _is_amount(x: Any) -> bool:
    return x is None or (isinstance(x, numbers.Real) and not isinstance(x, bool) and float(x) > 0)


_KINDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "model": (lambda x: isinstance(x, nn.Module), "an mlx.nn.Module"),
    "loss_fn": (callable, "a function of (model, *batch)"),
    "optimizer": (lambda x: isinstance(x, Optimizer), "an optimizer instance"),
    "averager": (lambda x: callable(x) or not x, "a GradientAverager or False"),
    **dict.fromkeys(SWITCHES, (lambda x: x in (True, False), "True or False")),
}


def require_kinds(who: str, **arguments: Any) -> None:
    """Raise unless each argument is of the kind that its name calls for."""
    for name, value in arguments.items():
        fits, wanted = _KINDS[name]
        if not fits(value):
            raise TypeError(f"{who} {name} must be {wanted}, but is {type(value).__name__}.")


class StepOptions(NamedTuple):
    """The options of :func:`make_train_step`."""

    remat_policy: Policy | None
    micro_batches: int
    max_grad_norm: float | None
    averager: Any
    compile: bool
    tied: bool
    update_in_backward: bool
    master_weights: bool
    shard_state: bool
    memory_budget: int | None

    @property
    def needs_plan(self) -> bool:
        """Whether blocks may be recomputed, or run in another order than in a plain pass."""
        is_given = self.remat_policy is not None or self.memory_budget is not None
        return is_given or self.micro_batches > 1 or self.update_in_backward

    def shared_by_ranks(self) -> list[tuple[str, str]]:
        """Word those that all ranks must agree on."""
        switches = [(name, str(bool(getattr(self, name)))) for name in SWITCHES]
        return [*switches, ("max_grad_norm", str(self.max_grad_norm))]

    def fault(self, replicas: Replicas) -> str | None:
        """Say why the options cannot hold, if they cannot."""
        budget = self.memory_budget
        if not _is_amount(self.max_grad_norm):
            return f"max_grad_norm must be above 0 or None, but is {self.max_grad_norm!r}."
        if not _is_amount(budget) or not 1 <= (budget or 1) < math.inf:
            return f"memory_budget must be a number of bytes, such as 6 * 2**30, but is {budget!r}."
        if budget and self.remat_policy is not None:
            return "A policy fixes the plan that a budget would choose. Leave remat_policy out."
        if self.averager is not False and (layer := next(iter(replicas.sharded.layers), None)):
            return f"{layer} is sharded, and averaging would mix its parts. Pass averager=False."
        if self.shard_state and replicas.sharded:
            return "A rank cannot update sharded layers that it lacks. Leave shard_state out."
        if self.shard_state and self.averager is False:
            return "shard_state needs the gradients of all ranks. Leave averager=False out."
        return None

    def stages(self, optimize: Optimize, replicas: Replicas) -> list[Stage]:
        """Give those that are on of: shard, masters or rounding, unscale, clip, the optimizer."""
        rescales: list[Rescale] = [Unscale()]
        if self.max_grad_norm is not None:
            rescales.append(Clip(self.max_grad_norm))
        widen = (
            MasterWeights(optimize)
            if self.master_weights
            else RoundStochastically(optimize, rescales)
        )
        stages: list[Stage] = [widen, *rescales, optimize]
        is_sharded = self.shard_state and replicas.are_several
        return [Shard(optimize, stages, replicas), *stages] if is_sharded else stages
