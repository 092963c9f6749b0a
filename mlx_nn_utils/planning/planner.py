"""The one planner: it measures, chooses a plan for each shape, and holds a step to its budget."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median_high
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.limits import ceiling, exact_buffers, lower_limit, memory_limit
from ..advice import Advice
from ..modules.ties import Weights
from ..offloading.weights import on_disk
from ..precision import eval_arrays
from ..rows import Common
from ..state.snapshot import snapshot_of_data
from .choosing import least_budget
from .costs import Costs, Overhead
from .disk import OnDisk
from .fixed import FixedPlan
from .measuring import Profiler
from .plan import BudgetError, Plan, in_mib
from .strategies import KEEP, STREAM, Hooks, Reading, following, keeping

Shapes = tuple[tuple[int, ...], ...]

_MOST_SLACK = 1.35
"""The costs of another shape serve if they overstate by no more than this."""

_NEAR_MISS, _MOST_TRIES = 1.35, 8
"""A measured peak may be high by chance, so a budget that it narrowly misses gets more tries."""

_UNORDERED_SLACK = 0.3
"""What late frees may add to each block's peak when no barrier holds the queue back."""

_JITTER = 1.02
"""What small buffers add to another measurement of the same batch."""


class PlannedStep(NamedTuple):
    """What the planner needs to know of a step."""

    trace: Callable[[Any, Hooks], tuple[mx.array, list[Weights]]]
    """Gives the unevaluated loss of a micro-batch, and the gradients of each backward pass."""
    compiler: Callable[[Any], Any] | None
    overhead: Callable[[], Overhead]
    state: Callable[[], Any]
    """Gives what the update keeps from step to step."""
    gathered: Callable[[Any], list[Any]]
    """Gives a value from each rank that must follow the same plan, as under sharded layers."""
    micro_batches: int
    holds_gradients: bool
    """False if it updates in the backward pass."""


class Planner(FixedPlan):
    """Recomputes as little as fits in ``budget`` bytes.

    Attributes:
        budget: The bytes.
        plan: The plan that was used last.
    """

    def __init__(self, model: nn.Module, budget: int, step: PlannedStep, advice: Advice) -> None:
        self._model, self.budget, self._step, self._advice = model, budget, step, advice
        self._setting: object = None
        self._measured: dict[Shapes, Costs] = {}
        self._plans: dict[Shapes, tuple[Plan, Costs]] = {}
        self._all_hooks: dict[Any, Hooks] = {}
        self._watched: list[Plan] = []
        self._settled: set[Shapes] = set()
        self._resident = self._peak = self._limit = 0

    def hooks_for(self, batch: Any) -> Hooks:
        shapes = self._shapes_of(batch)
        if shapes not in self._plans:
            self._plans[shapes] = self._borrowed(shapes) or self._measured_plan(batch, shapes)
        self.plan, costs = self._plans[shapes]
        if shapes not in self._settled and self.plan not in self._watched:
            self.note_peak()
            mx.reset_peak_memory()
            self._watched.append(self.plan)
        works = [costs.head, *(block.work for block in costs.blocks)]
        # MLX starts to wait only once it is past its limit.
        lower_limit(max(self._limit - max(works), self._resident))
        ways, reading = self.plan.ways, self.plan.reading
        has_room = self.plan.predicted + sum(works) < self.budget and not any(reading)
        is_plain = self._step.holds_gradients and _fits_in_any_order(self.plan, costs)
        has_room, is_plain = map(all, zip(*self._step.gathered([has_room, is_plain]), strict=True))
        if is_plain:
            hooks: Hooks = partial(keeping, self._model, ways)
        else:
            hooks = partial(following, self._model, ways, not has_room, reading=reading)
        # The very same object spares a compiled step the search for its state.
        return self._all_hooks.setdefault((*ways.items(), has_room, is_plain, reading), hooks)

    @contextmanager
    def holding(self, batch: Any) -> Iterator[None]:
        """Hold one step to the budget."""
        eval_arrays(self._model.state, self._step.state(), snapshot_of_data(batch).arrays)
        mx.synchronize()
        self._resident, self._watched, self._peak = mx.get_active_memory(), [], 0
        state, token = self._state_bytes(), ceiling.set(self._resident + self.budget)
        try:
            with memory_limit(self._resident + self.budget) as self._limit:
                yield
        finally:
            ceiling.reset(token)
        made = self._state_bytes() - state  # The first update makes state, which then is resident.
        self._resident += max(made, 0)
        self.note_peak()
        for plan in self._watched:
            plan.measured = max(plan.measured or 0, self._peak)
            if not made:
                self._settled.add(plan.shapes)
            if plan.measured > self.budget:
                self._advice.warn_once("budget", f"A step went over its memory_budget. {plan}")

    def has_room_for_two(self, run: Callable[[], Any]) -> bool:
        self.note_peak()
        mx.reset_peak_memory()
        run()
        return 2 * (mx.get_peak_memory() - self._resident) < self.budget

    def note_peak(self) -> None:
        """Take note of the peak so far."""
        if self._watched:
            self._peak = max(self._peak, mx.get_peak_memory() - self._resident)

    def least(self, batch: Any) -> int:
        """Measure, and give the least budget in which a micro-batch like ``batch`` fits."""
        with self.holding(batch):
            return self._least(self._measure(batch, self._shapes_of(batch)))

    def assume(self, batch: Any, costs: Costs) -> None:
        """Plan for this micro-batch and smaller ones from ``costs``, and so measure nothing."""
        shapes = self._shapes_of(batch)
        self._measured[shapes] = costs

    def comfortable_budget(self) -> int:
        """Give the budget in which all that was measured reads from disk in the fastest way."""
        disk, count = OnDisk.of(self._model), self._step.micro_batches
        return max(
            disk.comfortable_budget(c, self.overhead(), count) for c in self._measured.values()
        )

    def overhead(self) -> Overhead:
        """Count what the step needs beside its passes."""
        token = ceiling.set(self.budget)  # Under a budget, an update takes smaller parts.
        try:
            return self._step.overhead()
        finally:
            ceiling.reset(token)

    def _shapes_of(self, batch: Any) -> Shapes:
        """Give the shapes; and forget all if the model has changed in a way that takes memory."""
        trainable = dict(trees.named_leaves(self._model.trainable_parameters()))
        weights = trees.named_leaves(self._model.parameters())
        layouts = [(name, x.shape, x.dtype, name in trainable) for name, x in weights]
        modes = [(type(module), module.training) for module in self._model.modules()]
        setting = layouts, modes, len(on_disk(self._model))
        if setting != self._setting:
            self._setting, self._measured, self._plans, self._settled = setting, {}, {}, set()
        foreign = [x for x in trees.leaves(batch) if not isinstance(x, mx.array)]
        data = [x for x in trees.leaves(batch) if not isinstance(x, Common)]
        arrays = [*snapshot_of_data(data).arrays[1:], *foreign]
        shapes = tuple(tuple(x.shape) for x in arrays if hasattr(x, "shape"))
        if len(set(map(str, each := self._step.gathered(shapes)))) > 1:
            raise ValueError(
                f"{self._advice.who} Ranks that share a layer must run it by one plan, but their "
                f"batches have the shapes {each}. Pad them to one shape."
            )
        return shapes

    def _borrowed(self, shapes: Shapes) -> tuple[Plan, Costs] | None:
        """Plan from another shape's costs, which grow at most with the square of the batch."""
        factors = {known: _growth(shapes, known) ** 2 for known in self._measured}
        slacks = {known: factor * _growth(known, shapes) for known, factor in factors.items()}
        comparable = [known for known, slack in slacks.items() if math.isfinite(slack)]
        for known in sorted(comparable, key=slacks.__getitem__):
            found = self._chosen(shapes, self._measured[known].times(factors[known]))
            adds_no_time = found and set(found[0].ways.values()) <= {KEEP, STREAM}
            if found and (slacks[known] <= _MOST_SLACK or adds_no_time):
                return found
        return None

    def _measured_plan(self, batch: Any, shapes: Shapes) -> tuple[Plan, Costs]:
        needs = []
        for _ in range(_MOST_TRIES):
            costs = self._measure(batch, shapes)
            if found := self._chosen(shapes, costs):
                return found
            needs.append(self._least(costs))
            if len(needs) > 1 and min(needs) > _NEAR_MISS * self.budget:
                break
        least = median_high(needs)  # A need that is low by chance would not be found again.
        raise BudgetError(
            f"{self._advice.who} A batch of the shapes {', '.join(map(str, shapes))} does not fit "
            f"in {in_mib(self.budget)}. It needs at least memory_budget={least} "
            f"({in_mib(least)}). {self._cure(costs, least)}",
            least,
        )

    def _measure(self, batch: Any, shapes: Shapes) -> Costs:
        self.note_peak()
        mx.reset_peak_memory()
        profiler = Profiler(self._model, self._step.compiler)
        with exact_buffers():
            self._measured[shapes] = profiler.costs(partial(self._step.trace, batch))
        self._peak = max(self._peak, profiler.peak - self._resident)
        gc.collect()  # Cycles among the recorded calls would hold the weights of this step.
        return self._measured[shapes]

    def _chosen(self, shapes: Shapes, costs: Costs) -> tuple[Plan, Costs] | None:
        step, disk = self._step, OnDisk.of(self._model)
        own = disk.choose(costs, step.overhead(), step.micro_batches, self.budget)
        if not all(found := step.gathered(own)):
            return None
        ways, peak, reading, read = found[0]
        return Plan(shapes, ways, self.budget, peak, None, Reading(*reading), read), costs

    def _least(self, costs: Costs) -> int:
        least = max(self._step.gathered(least_budget(costs, self._step.overhead())))
        return int(least * _JITTER)

    def _state_bytes(self) -> int:
        return sum(getattr(x, "nbytes", 0) for x in trees.leaves(self._step.state()))

    def _cure(self, costs: Costs, least: int) -> str:
        if self._step.overhead().at_the_end > 0.9 * least:
            return "Most is the gradients: pass update_in_backward=True, or train fewer weights."
        cure = (
            "Smaller batches would help, or micro_batches if the loss is a mean over rows that do "
            "not depend on each other"
        )
        if not costs.blocks:
            return f"{cure}. The model has no repeated blocks, which a plan could recompute."
        if costs.head > max(block.work for block in costs.blocks):
            return f"{cure}. So would chunking the head with chunked_loss or lm.make_loss."
        return f"{cure}. For a language model, so would lm.stream_inplace."


def _fits_in_any_order(plan: Plan, costs: Costs) -> bool:
    """Tell whether nothing is recomputed or read, and all blocks could be at their peak at once."""
    if set(plan.ways.values()) != {KEEP} or plan.bytes_read:
        return False
    blocks, head, *_ = costs.with_slack(_UNORDERED_SLACK)
    beyond_kept = sum(max(block.work - block.options[KEEP].kept, 0) for block in blocks)
    return plan.predicted + head + beyond_kept < plan.budget


def _growth(shapes: Shapes, known: Shapes) -> float:
    """Give the most that an array of ``shapes`` has grown from ``known``, by its longer axes."""
    if list(map(len, shapes)) != list(map(len, known)):
        return math.inf
    growths = [
        math.prod(max(new / (old or 1e-9), 1) for new, old in zip(*pair, strict=True))
        for pair in zip(shapes, known, strict=True)
    ]
    return max(growths, default=1)
