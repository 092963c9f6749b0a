"""Telling whether a run will fit, from the shapes of its weights alone."""

from typing import Any

import mlx.core as mx
from mlx_lm.cli_ui import rprint

from ..lm.chunking import STREAMED, format_chunking
from ..lm.estimating import Estimate
from ..planning.choosing import least_budget
from ..planning.costs import Costs, Overhead
from ..planning.disk import OnDisk
from ..planning.plan import Plan, in_mib
from ..precision import is_half
from ..training.step import planner_of
from ..trees import nbytes
from . import memory, models
from .errors import refusing
from .memory import Fit
from .objectives.base import Objective
from .options import Options
from .outputs import Progress
from .placements import Placement, placements

_USED = 0.95
"""The part of a plan's predicted peak, which has margins, that a step takes."""


def show(objective: Objective, options: Options, saved: Progress) -> None:
    """Print the plan for the longest rows, the least budget, and the peak."""
    problem = f"Cannot estimate the memory of --model {options.model}"
    with refusing(
        problem, OSError, RuntimeError, ValueError, LookupError, AttributeError, TypeError
    ):
        model = models.load_shapes(options)
        roomy = Options(**vars(options) | {"memory_budget": 2**62})
        shape = memory.rows_of(options) * objective.sets["train"].sequences, objective.longest
        runs = {each: Run(options, each, *shape) for each in placements(model, roomy, saved)}
    tried = (runs[each].fitted(options.memory_budget) for each in placements(model, options, saved))
    found = next(filter(None, tried), None)
    leasts = {
        where: min(run.least() for each, run in runs.items() if each.is_on_disk == is_on_disk)
        for is_on_disk, where in ((False, "in memory"), (True, "on disk"))
        if any(each.is_on_disk == is_on_disk for each in runs)
    }
    rprint(f"Memory budget: {in_mib(options.memory_budget)}.", found[0] if found else "Too small.")
    for where, (_, advice) in leasts.items():
        rprint(
            f"The least budget with the weights {where}, with a margin: --memory-budget {advice}"
        )
    peak = found[1] if found else min(leasts.values())[0]
    rprint(f"Estimated peak memory: {peak / 1e9:.3f} GB")


class Run:
    """What a run on batches of ``rows`` by ``length`` tokens would take in one placement."""

    def __init__(self, options: Options, placement: Placement, rows: int, length: int) -> None:
        model = models.load_shapes(options)
        blocks = {id(block) for block in model.layers}
        paths = {path: module for path, module in model.named_modules() if id(module) in blocks}
        self._stored, stored = {path: _frozen(paths[path]) for path in paths}, _frozen(model)
        if placement.dtype == "float32":
            model.apply(lambda x: x.astype(mx.float32) if is_half(x) else x)
        masters = options.master_weights or models.needs_masters(model, options)
        self._options = options = Options(**vars(options) | {"master_weights": masters})
        self._make = memory.step_maker(model, models.make_optimizer(options), options)
        self._state = memory.beside_weights(self._make(len), length, options)
        self._fixed = (
            self._state + nbytes(model.parameters()) - _frozen(model) * placement.is_on_disk
        )
        self._placement, self._shape = placement, (rows, length)
        self._estimate = Estimate(model, rows, length - 1)
        self._wide = {path: _frozen(block) * placement.is_on_disk for path, block in paths.items()}
        self._others = (stored - sum(self._stored.values())) * placement.is_on_disk
        inside = {id(module) for block in model.layers for module in block.modules()}
        layers = [m for m in model.modules() if len(m.modules()) == 1 and id(m) not in inside]
        self._head = max(map(_frozen, layers), default=0) * placement.is_on_disk
        self._fits = list(memory.fits_of([(0, 1), *STREAMED], options))

    def least(self) -> tuple[int, str]:
        """Give the peak under the least budget, and that budget."""
        need = min(least_budget(self._costs(f, self._wide), self._overhead(f)) for f in self._fits)
        return self._fixed + int(_USED * need), memory.advised(self._fixed, need)

    def fitted(self, budget: int) -> tuple[str, int] | None:
        """Choose as the command would. Give its words and the peak, or None if nothing fits."""
        for fit in self._fits:
            room, overhead = budget - self._fixed, self._overhead(fit)
            if least_budget(self._costs(fit, self._wide), overhead) <= room:
                return self._planned(fit, overhead, budget)
        return None

    def _planned(self, fit: Fit, overhead: Overhead, budget: int) -> tuple[str, int] | None:
        count, wide, fixed = self._options.grad_accumulation_steps, dict(self._wide), self._fixed
        ample = self._disk(wide).comfortable_budget(self._costs(fit, wide), overhead, count)
        for path, size in self._wide.items():
            if fixed + size + ample <= budget:
                fixed += wide.pop(path)
        disk = self._disk(wide)
        if not (found := disk.choose(self._costs(fit, wide), overhead, count, budget - fixed)):
            return None
        lines = [format_chunking(*self._estimate.sizes((fit.slices, fit.chunks)))]
        lines += ["Computing in float32."] * (self._placement.dtype == "float32")
        lines += ["Updating each block in the backward pass."] * fit.in_backward
        if self._placement.is_on_disk:
            lines.append(
                memory.worded_disk(sum(disk.blocks.values()) + disk.others, fixed - self._state)
            )
        plan = Plan((self._shape,), found[0], budget - fixed, found[1], None, *found[2:])
        return "\n".join([*lines, str(plan)]), fixed + int(_USED * plan.predicted)

    def _disk(self, wide: dict[str, int]) -> OnDisk:
        blocks = {path: self._stored[path] for path, size in wide.items() if size}
        return OnDisk(blocks, self._others, max(wide.values(), default=0))

    def _costs(self, fit: Fit, wide: dict[str, int]) -> Costs:
        saving = fit.slices, fit.chunks
        return self._estimate.costs(saving, wide, self._head)

    def _overhead(self, fit: Fit) -> Overhead:
        in_backward = fit.in_backward or self._options.update_in_backward
        more = {"compile": not fit.slices, "update_in_backward": in_backward}
        return planner_of(self._make(len, memory_budget=1, **more)).overhead()


def _frozen(module: Any) -> int:
    return nbytes(module.parameters()) - nbytes(module.trainable_parameters())
