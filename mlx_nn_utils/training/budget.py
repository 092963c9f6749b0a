"""Keeping a train step within a memory budget."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx

from .. import trees
from .._mlx.limits import ceiling, memory_limit
from ..planning.choosing import choose, least_budget
from ..planning.costs import Costs
from ..planning.measuring import Surveyor
from ..planning.plan import BudgetError, Plan, growth, in_mib
from ..planning.ways import KEEP, STREAM, Follower, Ways, intercepting
from ..precision import eval_arrays
from ..state.boundary import Opaque
from ..state.snapshot import snapshot_of_data
from .arguments import Options
from .batches import Batch
from .compiled import Compiled, Eager
from .losses import Outcome
from .overhead import overhead_of
from .rule import Rule

Shapes = tuple[tuple[int, ...], ...]
Differentiate = Callable[[Callable[[], AbstractContextManager[Any]], Batch], Outcome]

_MOST_SLACK = 1.35
"""The costs of another shape serve if they overstate by no more than this."""

_NEAR_MISS, _MOST_TRIES = 1.5, 4
"""A measured peak may be high by chance, so a budget that it narrowly misses gets more tries."""


class Budget(Opaque):
    """Computes a piece of a batch by a plan for its shapes.

    Attributes:
        plan: The plan that was used last.
    """

    def __init__(
        self, size: int, differentiate: Differentiate, rule: Rule, options: Options, ranks: int
    ) -> None:
        self._size, self._differentiate = size, differentiate
        self._rule, self._overhead = rule, partial(overhead_of, rule, options, ranks)
        follow = partial(_follow, differentiate, rule.model)
        self._piece = (Compiled if rule.compile else Eager)(follow, rule.advice)
        self._setting: object = None
        self._measured: dict[Shapes, Costs] = {}
        self._plans: dict[Shapes, tuple[Plan, int]] = {}
        self._new: list[Plan] = []
        self._settled: set[Shapes] = set()
        self._resident = self._peak = 0
        self._is_watching = False
        self.plan: Plan | None = None

    def __call__(self, batch: Batch, before: Any) -> Any:
        plan, headroom = self._plan_for(batch)
        self.plan = plan
        if plan.shapes not in self._settled and plan not in self._new:
            self._new.append(plan)
            self._restart_peak()
        limit = self._resident + self._size - headroom
        mx.set_memory_limit(min(mx.set_memory_limit(limit), limit))
        return self._piece(plan.ways, batch, before=before)

    @contextmanager
    def holding(self, batch: Batch) -> Iterator[None]:
        """Set MLX's limit for one step, and note the peak for plans that are new."""
        eval_arrays(self._rule.all_state(), snapshot_of_data(batch).arrays)
        mx.synchronize()
        self._resident, self._new, self._peak = mx.get_active_memory(), [], 0
        state, self._is_watching = _state_bytes(self._rule), False
        token = ceiling.set(self._resident + self._size)
        try:
            with memory_limit(self._resident + self._size):
                yield
        finally:
            ceiling.reset(token)
        made = _state_bytes(self._rule) - state
        self.note_peak(self._resident + max(made, 0))
        for plan in self._new:
            plan.measured = max(plan.measured or 0, self._peak)
            if not made:  # State that is made on the way hides a part of the peak.
                self._settled.add(plan.shapes)

    def note_peak(self, resident: int | None = None) -> None:
        """Read the peak so far. The first update makes state, which is resident after it."""
        if self._is_watching:
            self._peak = max(self._peak, mx.get_peak_memory() - (resident or self._resident))

    def _restart_peak(self) -> None:
        self.note_peak()
        mx.reset_peak_memory()
        self._is_watching = True

    def least(self, batch: Batch) -> int:
        """Measure, and give the least budget in which a piece like ``batch`` fits."""
        with self.holding(batch):
            self._note_setting(batch)
            return least_budget(self._measure(batch), self._overhead())

    def _plan_for(self, batch: Batch) -> tuple[Plan, int]:
        self._note_setting(batch)
        shapes = _shapes_of(batch)
        if shapes not in self._plans:
            self._restart_peak()
            self._plans[shapes] = self._borrowed(shapes) or self._measured_plan(batch, shapes)
        return self._plans[shapes]

    def _note_setting(self, batch: Batch) -> None:
        """Forget all if the model has changed in a way that changes its memory."""
        model = self._rule.model
        trainable = dict(trees.named_leaves(model.trainable_parameters()))
        setting = (
            [
                (n, x.shape, x.dtype, n in trainable)
                for n, x in trees.named_leaves(model.parameters())
            ],
            [(type(module), module.training) for module in model.modules()],
        )
        if setting != self._setting:
            self._setting, self._measured, self._plans = setting, {}, {}
            self._settled.clear()

    def _borrowed(self, shapes: Shapes) -> tuple[Plan, int] | None:
        """Plan from another shape's costs, which grow at most with the square of the batch."""
        factors = {known: growth(shapes, known) ** 2 for known in self._measured}
        slacks = {known: factor * growth(known, shapes) for known, factor in factors.items()}
        comparable = [known for known, slack in slacks.items() if math.isfinite(slack)]
        for known in sorted(comparable, key=slacks.__getitem__):
            found = self._chosen(shapes, self._measured[known].times(factors[known]))
            if found and (slacks[known] <= _MOST_SLACK or _adds_no_time(found[0].ways)):
                return found
        return None

    def _measured_plan(self, batch: Batch, shapes: Shapes) -> tuple[Plan, int]:
        for _ in range(_MOST_TRIES):
            costs = self._measure(batch)
            if found := self._chosen(shapes, costs):
                return found
            if (least := least_budget(costs, self._overhead())) > _NEAR_MISS * self._size:
                break
        raise BudgetError(
            f"{self._rule.advice.who} A batch of the shapes {', '.join(map(str, shapes))} does not "
            f"fit in {in_mib(self._size)}. It needs at least memory_budget={least} "
            f"({in_mib(least)}). {self._cure(costs, least)}",
            least,
        )

    def _measure(self, batch: Batch) -> Costs:
        rule = self._rule
        compiler = partial(Compiled, advice=rule.advice) if rule.compile else None
        surveyor = Surveyor(rule.model, compiler)
        costs = surveyor.costs(partial(_gradients, self._differentiate, rule.model, batch))
        self._peak = max(self._peak, surveyor.peak - self._resident)
        self._measured[_shapes_of(batch)] = costs
        return costs

    def _chosen(self, shapes: Shapes, costs: Costs) -> tuple[Plan, int] | None:
        if not (found := choose(costs, self._overhead(), self._size)):
            return None
        # MLX starts to wait only once it is past its limit.
        largest = max([costs.head, *(block.work for block in costs.blocks)])
        return Plan(shapes, found[0], self._size, found[1]), min(largest // 2, self._size // 2)

    def _cure(self, costs: Costs, least: int) -> str:
        if self._overhead().at_the_end > 0.9 * least:
            return "Most is the gradients: pass update_in_backward=True, or train fewer weights."
        cure = "Smaller batches or micro_batches would help"
        if not costs.blocks:
            return f"{cure}. The model has no repeated blocks, which a plan could recompute."
        if costs.head > max(block.work for block in costs.blocks):
            return f"{cure}, and so would chunking the head with chunked_loss or lm.make_loss."
        return f"{cure}, and for a language model so would lm.stream_inplace."


def _follow(differentiate: Differentiate, model: Any, ways: Ways, batch: Batch) -> Outcome:
    return differentiate(partial(intercepting, model, Follower(ways)), batch)


def _gradients(differentiate: Differentiate, model: Any, batch: Batch, handle: Any) -> Any:
    loss, _, gradients = differentiate(partial(intercepting, model, handle), batch).means
    return loss, gradients


def _state_bytes(rule: Rule) -> int:
    return sum(getattr(x, "nbytes", 0) for x in trees.leaves(rule.all_state()[1:]))


def _shapes_of(batch: Batch) -> Shapes:
    foreign = [
        x for x in trees.leaves(batch) if hasattr(x, "shape") and not isinstance(x, mx.array)
    ]
    return tuple(tuple(x.shape) for x in [*snapshot_of_data(batch).arrays[1:], *foreign])


def _adds_no_time(ways: Ways) -> bool:
    return set(ways.values()) <= {KEEP, STREAM}
