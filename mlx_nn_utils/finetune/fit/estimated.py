"""Telling whether a job will fit, from the shapes of its weights alone."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from ...lm.chunking import STREAMED, format_chunking
from ...lm.estimating import Estimate
from ...planning.choosing import least_budget
from ...planning.costs import Costs, Overhead
from ...planning.disk import OnDisk
from ...planning.plan import Plan
from ...precision import is_half
from ...training.step import planner_of
from ...trees import nbytes
from ..config import Config
from ..objectives import Objective
from ..optimizers import make_optimizer
from .choosing import (
    PREFIX_PART,
    Fit,
    Footprint,
    TooSmall,
    advised,
    budget_of,
    choose,
    training_fits,
)
from .placements import Placement, format_disk, frozen_bytes, placements
from .steps import bytes_between_steps, make_step

_USED = 0.95
"""The part of a plan's predicted peak, which has margins, that a step takes."""


class Forecast(NamedTuple):
    """What a job would do within the budget, or else within the least one.

    Attributes:
        text: The choice in words, or None if nothing fits.
        least_budgets: A value for --memory-budget, by whether weights then stay on disk.
    """

    text: str | None
    peak: int
    least_budgets: dict[bool, str]


class Estimated(Footprint):
    """Follows the shapes of a model that is never evaluated, and that this may change."""

    def __init__(self, model: Any, placement: Placement, sequences: int, length: int) -> None:
        self._model, self.placement, self.length = model, placement, length
        blocks = {id(block) for block in model.layers}
        paths = {path: module for path, module in model.named_modules() if id(module) in blocks}

        def on_disk(module: Any) -> int:
            return frozen_bytes(module) * placement.is_on_disk

        self._stored = {path: on_disk(block) for path, block in paths.items()}
        self._others = on_disk(model) - sum(self._stored.values())
        if placement.dtype == "float32":
            model.apply(lambda x: x.astype(mx.float32) if is_half(x) else x)
        self.fixed = nbytes(model.parameters()) - on_disk(model)
        self._reads = {path: on_disk(block) for path, block in paths.items()}
        inside = {id(module) for block in model.layers for module in block.modules()}
        layers = [m for m in model.modules() if len(m.modules()) == 1 and id(m) not in inside]
        self._head_read = max(map(on_disk, layers), default=0)
        self._estimate = cache(lambda rows, length: Estimate(model, rows * sequences, length - 1))

    @abstractmethod
    def described(self, fit: Fit, budget: int) -> tuple[str, int]:
        """Give the choice in words, and its peak."""

    def _costs(self, fit: Fit, length: int, reads: dict[str, int]) -> Costs:
        return self._estimate(fit.rows, length).costs(fit.chunking, reads, self._head_read)

    def _lines(self, fit: Fit) -> list[str]:
        sizes = self._estimate(fit.rows, self.length).sizes(fit.chunking)
        is_wide = self.placement.dtype == "float32"
        return [format_chunking(*sizes), *["Computing in float32."] * is_wide]


def forecast(
    load: Callable[[], Any], footprint_of: Callable[[Any, Placement], Estimated], config: Config
) -> Forecast:
    """Choose as the job would, and find the least budgets."""
    model, budget = load(), budget_of(config)
    each = {p: footprint_of(load(), p) for p in placements(model, config.dtype, 2**62)}
    leasts: dict[bool, tuple[int, str]] = {}
    for placement, footprint in each.items():
        need = min(footprint.need(fit, footprint.length) for fit in footprint.fits())
        own = footprint.fixed + int(_USED * need), advised(footprint.fixed, need)
        leasts[placement.is_on_disk] = min(own, leasts.get(placement.is_on_disk, own))
    advice = {is_on_disk: least for is_on_disk, (_, least) in leasts.items()}
    try:
        footprint, fit = choose(placements(model, config.dtype, budget), each.__getitem__, budget)
    except TooSmall:
        return Forecast(None, min(leasts.values())[0], advice)
    return Forecast(*footprint.described(fit, budget), advice)


def estimate_training(load: Callable[[], Any], objective: Objective, config: Config) -> Forecast:
    """Foresee a run on the longest rows, with the model that ``load`` gives lazily."""
    return forecast(load, partial(_Training, objective=objective, config=config), config)


class _Training(Estimated):
    def __init__(self, model: Any, placement: Placement, objective: Objective, config: Config):
        sequences = objective.sets["train"].sequences
        super().__init__(model, placement, sequences, objective.longest("train", "valid"))
        self._config, self._optimizer, self._objective = config, make_optimizer(config), objective
        self._state = bytes_between_steps(model, self._optimizer, config, self.length)
        self.fixed += self._state

    def fits(self) -> Iterator[Fit]:
        return training_fits([(0, 1), *STREAMED], self._config)

    def need(self, fit: Fit, length: int) -> int:
        return least_budget(self._costs(fit, length, self._reads), self._overhead(fit))

    def described(self, fit: Fit, budget: int) -> tuple[str, int]:
        count, overhead = self._config.grad_accumulation_steps, self._overhead(fit)
        reads, tokens = dict(self._reads), sum(map(len, self._objective.prefixes.frequent()))
        remembered = self._estimate(fit.rows, self.length).frozen_bytes(tokens)
        spare = budget - self.fixed - self.need(fit, self.length)
        fixed = self.fixed + min(remembered, spare // PREFIX_PART)
        costs = self._costs(fit, self.length, reads)
        comfortable = self._disk(reads).comfortable_budget(costs, overhead, count)
        for path, size in self._reads.items():
            if fixed + size + comfortable <= budget:
                fixed += reads.pop(path)
        disk = self._disk(reads)
        found = disk.choose(self._costs(fit, self.length, reads), overhead, count, budget - fixed)
        assert found  # The chooser has seen it fit with all weights on disk.
        lines = self._lines(fit) + ["Updating each block in the backward pass."] * fit.in_backward
        if self.placement.is_on_disk:
            lines.append(format_disk(sum(disk.blocks.values()) + disk.others, fixed - self._state))
        shapes = ((fit.rows, self.length),)
        plan = Plan(shapes, found[0], budget - fixed, found[1], None, *found[2:])
        return "\n".join([*lines, str(plan)]), fixed + int(_USED * plan.predicted)

    def _costs(self, fit: Fit, length: int, reads: dict[str, int]) -> Costs:
        prefix = self._objective.least_prefix(length)
        shared = prefix.length if prefix else 0
        return self._estimate(fit.rows, length).costs(fit.chunking, reads, self._head_read, shared)

    def _disk(self, reads: dict[str, int]) -> OnDisk:
        blocks = {path: self._stored[path] for path, size in reads.items() if size}
        return OnDisk(blocks, self._others, max(reads.values(), default=0))

    def _overhead(self, fit: Fit) -> Overhead:
        step = make_step(self._model, len, self._optimizer, self._config, fit, 1)
        return planner_of(step).overhead()
