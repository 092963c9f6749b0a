"""Fitting a training run by measuring its step on the real weights."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.optimizers import Adam, AdamW, Optimizer

from ...lm.estimating import Estimate
from ...lm.losses import NextTokenLoss
from ...offloading.inplace import keep_in_memory
from ...offloading.weights import bytes_on_disk
from ...optimizers import Adam8bit
from ...planning.costs import Costs
from ...planning.plan import in_mib
from ...planning.strategies import KEEP
from ...state.snapshot import snapshot_of_data
from ...training.step import TrainStep, planner_of
from ..config import Config
from ..events import Working, emit
from ..model import pretrained
from ..objectives import Objective
from ..optimizers import make_optimizer
from ..ranks import most_of_ranks, on_any_rank
from .choosing import PREFIX_PART, Fit, Footprint, budget_of, choose, rows_on_a_rank, training_fits
from .placements import Placement, format_disk, placements
from .steps import bytes_between_steps, chunker_of, make_step

_SPARE = 4
"""A budget of so many times the estimate for all blocks at once needs no measuring."""


class Training(NamedTuple):
    """A model that is ready to train within the budget.

    Attributes:
        base: A checksum of its frozen weights, as they are stored.
        text: The choice, in words.
    """

    model: Any
    optimizer: Optimizer
    step: TrainStep
    loss: NextTokenLoss
    placement: Placement
    fit: Fit
    base: int
    text: str


def fit_training(
    load: Callable[[], Any],
    objective: Objective,
    config: Config,
    kept: tuple[Placement, Fit] | None,
) -> Training:
    """Read the model that ``load`` gives lazily, and choose how it trains, or do as ``kept``."""
    budget = budget_of(config)
    choices = [kept[0]] if kept else placements(load(), config.dtype, budget)
    fit = None
    if kept:  # The number of ranks may have changed, and the user may ask for more.
        in_backward = kept[1].in_backward or config.update_in_backward
        fit = Fit(kept[1].chunking, rows_on_a_rank(config), in_backward)
    footprint, fit = choose(
        choices, lambda each: _Measured(load(), each, objective, config), budget, fit
    )
    return footprint.ready(fit, kept[1].prefix_room if kept else None)


class _Measured(Footprint):
    def __init__(self, model: Any, placement: Placement, objective: Objective, config: Config):
        self._model, self._objective, self._config = model, objective, config
        self.placement, self.length = placement, objective.longest("train", "valid")
        emit(
            Working("Verifying the weights on disk" if placement.is_on_disk else "Reading weights")
        )
        self._base = pretrained.read_weights(model, config.model, *placement)
        emit(Working("Planning the memory"))
        objective.verify_sharing(model)
        self._optimizer, self._chunker = make_optimizer(config), chunker_of(model)
        self._state = bytes_between_steps(model, self._optimizer, config, self.length)
        self.fixed = self._state + mx.get_active_memory()
        self._last: tuple[Fit, TrainStep] | None = None
        self._last_need = 0

    def fits(self) -> Iterator[Fit]:
        return training_fits(self._chunker, self._config)

    def need(self, fit: Fit, length: int) -> int:
        if self._costs_that_surely_fit and fit == next(self.fits()):
            return 0
        rows = fit.rows * self._config.grad_accumulation_steps
        self._last_need = self._step(fit).least_budget(*self._objective.largest(rows, length))
        return self._last_need

    def cure(self, total: int) -> str:
        """Say what 8-bit state would save, if that is worth its change of the results."""
        config = self._config.model_copy(update={"master_weights": False})
        if type(self._optimizer) not in (Adam, AdamW):
            return ""
        less = self._state - bytes_between_steps(self._model, Adam8bit(0.0), config, self.length)
        flags = f"--optimizer {config.optimizer}8bit"
        flags += " in place of --master-weights" * self._config.master_weights
        offer = f" {flags} would save {in_mib(less)}, and changes the results slightly."
        return offer if less > total / 100 else ""

    def ready(self, fit: Fit, prefix_room: int | None) -> Training:
        """Make the step. Weights on disk are read for good, as far as that leaves it at ease."""
        lines = []
        if prefix_room is None:
            spare = budget_of(self._config) - most_of_ranks(self.fixed + self._last_need)
            prefix_room = spare // PREFIX_PART
        planner = planner_of(self._step(fit))
        prefixes = self._objective.prefixes
        if prefixes.of("train") and prefixes.sharing.hooks:
            lines.append(f"{prefixes.describe()} A batch computes its prefix once.")
        if used := prefixes.remember(self._model, prefix_room):
            self.fixed, planner.budget = self.fixed + used, planner.budget - used
            lines.append(
                f"The frozen blocks compute it only once in all, which takes {in_mib(used)}."
            )
        if self.placement.is_on_disk:
            self.need(fit, self.length)
            keep_in_memory(
                self._model, -most_of_ranks(planner.comfortable_budget() - planner.budget)
            )
            self.fixed, self._last = self._state + mx.get_active_memory(), None
            lines.append(format_disk(bytes_on_disk(self._model), self.fixed - self._state))
        step = self._step(fit)
        if (costs := self._costs_that_surely_fit) and fit == next(self.fits()):
            planner_of(step).assume((self._objective.largest(fit.rows, self.length), {}), costs)
        lines.insert(0, str(self._chunker))
        if fit.in_backward:
            lines.append("Updating each block in the backward pass, so that the gradients fit.")
        parts = self._model, self._optimizer, step, self._chunker.loss
        fit = fit._replace(prefix_room=prefix_room)
        return Training(*parts, self.placement, fit, self._base, "\n".join(lines))

    def _step(self, fit: Fit) -> TrainStep:
        """Keep the last step, which has measured the largest batch."""
        if not self._last or self._last[0] != fit:
            self._chunker.apply(fit.chunking)
            loss, config = partial(self._objective.loss, self._chunker.loss), self._config
            room = budget_of(config) - self.fixed
            self._last = fit, make_step(self._model, loss, self._optimizer, config, fit, room)
        return self._last[1]

    @cached_property
    def _costs_that_surely_fit(self) -> Costs | None:
        """The estimated costs, if they fit so easily that measuring them would only take time."""
        costs = None if self.placement.is_on_disk else self._estimated_costs()
        room = (budget_of(self._config) - self.fixed) // self._config.grad_accumulation_steps
        if costs:
            blocks = sum(b.work + b.options[KEEP].kept + b.gradients for b in costs.blocks)
            costs = costs if _SPARE * (blocks + costs.head + costs.outside_blocks) < room else None
        return None if on_any_rank(costs is None) else costs

    def _estimated_costs(self) -> Costs | None:
        rows = rows_on_a_rank(self._config) * self._objective.sets["train"].sequences
        prefix = self._objective.least_prefix(self.length)
        shared = prefix.length if prefix and self._objective.prefixes.sharing.hooks else 0
        before = snapshot_of_data(self._model)
        try:
            return Estimate(self._model, rows, self.length - 1).costs((0, 1), {}, 0, shared)
        except Exception:  # Then it is measured.
            return None
        finally:
            before.restore()
