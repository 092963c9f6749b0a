"""One call that trains: on one process or many, compiled or not, whole or in micro-batches."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from os import PathLike
from typing import Any, Literal, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.limits import BufferCache, within_working_set
from ..advice import Advice
from ..compiling.calls import Compiled, Eager
from ..distributed.replicas import Replicas
from ..modules.copies import refuse_copied_modules, refuse_lost_ties
from ..modules.ties import Ties
from ..offloading.hooks import watching_files
from ..planning.fixed import FixedPlan, check_policy
from ..planning.plan import Plan
from ..planning.planner import PlannedStep, Planner
from ..policies import Policy, nothing_saveable
from ..precision import never_evaluated
from ..rows import require_count
from ..state.boundary import Opaque
from .checkpoints.runs import Checkpoints
from .evaluation import EvalStep
from .gradients.batches import Batch, split_batch
from .gradients.losses import ModelLoss
from .gradients.ranks import AveragedSource
from .gradients.source import GradientSource
from .gradients.splitting import check_split
from .options import SWITCHES, StepOptions, require_kinds
from .overhead import overhead_of, state_bytes_of
from .transaction import Transaction, interrupt_deferred
from .update.chain import Chain, Optimize
from .update.loop import UpdateLoop
from .update.ranks import Agreement
from .update.state import held_arrays

_WHO = "[make_train_step]"
_Step = TypeVar("_Step", "TrainStep", EvalStep)


class StepResult(NamedTuple):
    """What a step saw, over all its micro-batches and ranks. The arrays are evaluated."""

    loss: mx.array
    """The mean loss, before the update."""
    weight: mx.array
    """The sum of the weights that the loss gave, or else the number of rows."""
    grad_norm: mx.array
    """The norm of all gradients, before clipping."""
    metrics: Any
    """The weighted mean of the loss's metrics; ``{}`` if it has none."""
    skipped: bool
    """True if nothing was updated, because the weight was 0 or something was not finite."""


def make_train_step(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    optimizer: Optimizer,
    *,
    remat_policy: Policy | None = None,
    micro_batches: int = 1,
    max_grad_norm: float | None = None,
    averager: Callable[..., Any] | Literal[False] | None = None,
    compile: bool = True,
    tied: bool | None = None,
    update_in_backward: bool = False,
    master_weights: bool = False,
    shard_state: bool = False,
    memory_budget: int | None = None,
) -> "TrainStep":
    """Make ``step(*batch, **named_batch)``, which updates ``model`` and ``optimizer``.

    A step that is skipped or raises leaves both as the last completed step left them.

    Args:
        model: The module to train.
        loss_fn: ``loss_fn(model, *batch)`` gives a mean loss, ``(loss, weight)`` or
            ``(loss, weight, metrics)``. The weight is what the loss is a mean over, such as the
            number of tokens.
        optimizer: Any optimizer from ``mlx.optimizers``.
        remat_policy: If given, each of the model's repeated blocks is recomputed under it.
        micro_batches: How many parts to split the batch into, along its first axis. The loss must
            be a mean over rows that do not depend on each other.
        max_grad_norm: If given, larger gradients are scaled down to this norm.
        averager: A :class:`GradientAverager`, or False for no averaging. By default one over all
            ranks.
        compile: Whether to compile. A change made in Python between steps is honoured either way.
        tied: Whether one array in two trainable places is one weight. False trains them apart.
            By default it is, but a step refuses what may be a copy of a module, or a lost tie.
        update_in_backward: Update each block as soon as its gradient exists, and free that.
            Clipping, or scaling a float16 loss, then takes a backward pass for the norm first.
        master_weights: Keep float32 copies and optimizer state for 16-bit weights. Without it,
            they are updated in float32 and rounded stochastically, which is right on average.
        shard_state: Give each rank the optimizer's state for its shard of the weights only.
        memory_budget: The bytes that a step may take above the weights and the optimizer's state.
            It recomputes as little as fits, and ``step.plan`` shows what.

    Raises:
        ValueError: From a step, if its result would be wrong, as when a metric stands in the
            weight's place or micro-batches change the loss; if the update would not be finite; or
            if many steps in a row were skipped. Nothing has changed then.

    Example:
        >>> from mlx.optimizers import SGD
        >>> model = nn.Linear(2, 1)
        >>> step = make_train_step(model, lambda m, x: m(x).square().mean(), SGD(0.1))
        >>> first, second = step(mx.ones((4, 2))), step(mx.ones((4, 2)))
        >>> (second.loss < first.loss).item(), second.weight.item(), second.skipped
        (True, 4.0, False)
    """
    switches = update_in_backward, master_weights, shard_state
    require_kinds(_WHO, model=model, loss_fn=loss_fn, optimizer=optimizer, averager=averager)
    require_kinds(_WHO, **dict(zip(SWITCHES, switches, strict=True)))
    require_count(micro_batches, f"{_WHO} micro_batches")
    given = remat_policy, micro_batches, max_grad_norm, averager, compile, tied in (None, True)
    options = StepOptions(*given, *switches, memory_budget)
    return TrainStep(model, loss_fn, optimizer, options, checks_ties=tied is None)


class TrainStep(Opaque):
    """What :func:`make_train_step` gives: ``step(*batch, **named_batch)`` trains on a batch.

    All its arguments go to the loss, after the model. It returns a :class:`StepResult`.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        optimizer: Optimizer,
        options: StepOptions,
        checks_ties: bool,
    ) -> None:
        advice, replicas = Advice(_WHO), Replicas(model, options.averager, _WHO)
        if fault := options.fault(replicas):
            raise ValueError(f"{_WHO} {fault}")
        replicas.sharded.require_sum_scatter(_WHO)
        self._options, self._advice, self._replicas = options, advice, replicas
        self._compiler = partial(Compiled if options.compile else Eager, advice=advice)
        optimize = Optimize(model, optimizer, options.tied)
        self._chain = Chain(optimize, options.stages(optimize, replicas), self._compiler)
        self._loss = ModelLoss(model, loss_fn, _WHO, options.tied, options.update_in_backward)
        self._loss.scale = self._chain.scale
        if replicas.average_in_backward:
            self._loss.rank_factor = replicas.sharded.rank_factor
        self._planner = self._make_planner()
        self._budget = self._planner if isinstance(self._planner, Planner) else None
        trace: Any = self._compiler(self._loss.differentiate)
        if options.needs_plan:
            trace = partial(_trace, trace, self._planner, self._chain, options.update_in_backward)
        source = AveragedSource if replicas.is_needed else GradientSource
        self._source = source(self._loss, trace, options.micro_batches, replicas)
        self._ranks = None
        if replicas.is_needed:
            self._ranks = Agreement(self._chain, replicas, options.shared_by_ranks())
        self._update = UpdateLoop(self._chain, self._ranks, advice)
        self._ties = Ties(model) if options.tied else None
        self._runs = Checkpoints(self._chain, loss_fn, replicas, self._ties)
        self._cache = BufferCache()
        self._checks_ties, self._has_begun, self._may_have_ties = checks_ties, False, True

    def __call__(self, /, *args: Any, **kwargs: Any) -> StepResult:
        batch = args, kwargs
        files = watching_files(self._chain.model) if never_evaluated else nullcontext()
        budget = self._budget.holding(batch) if self._budget else nullcontext()
        with interrupt_deferred(), within_working_set(), files, budget:
            self._begin()
            result = None
            while result is None:
                result = self._attempt(batch)
            if self._ranks:
                self._ranks.end()
            self._cache.note_shapes(trees.leaves(batch))
        return result

    @property
    def plan(self) -> Plan | None:
        """What ``memory_budget`` chose for the last batch, if anything. It prints as a table."""
        return self._planner.plan

    def least_budget(self, /, *batch: Any, **named_batch: Any) -> int:
        """Measure the least ``memory_budget`` in which such a batch fits, and train nothing."""
        if not self._budget:
            raise ValueError(f"{_WHO} This step does not plan. Make it with a memory_budget.")
        self._chain.begin(held_arrays(self._chain.model), weights_are_new=False)
        parts = split_batch((batch, named_batch), self._options.micro_batches, _WHO)
        with watching_files(self._chain.model):
            return self._budget.least(max(parts, key=lambda part: part.rows).batch)

    def state_bytes(self) -> int:
        """Count the optimizer's state and the master copies that the largest rank will hold."""
        return state_bytes_of(self._chain, self._replicas)

    def save(self, folder: str | PathLike[str], extra: Any = None) -> None:
        """Store what training has changed in ``folder``, in place of an earlier save there.

        That is the trainable weights, changed buffers, ties, the optimizer's state, master copies
        and each rank's random key. Call it on every rank; the first one writes. If it fails or is
        killed, the earlier save stays whole.

        Args:
            folder: It is made if need be.
            extra: Anything that JSON holds, such as the step's number.
        """
        with interrupt_deferred():
            self._may_have_ties = True
            self._runs.save(folder, extra)

    def load(self, folder: str | PathLike[str]) -> Any:
        """Go on from the save in ``folder``, and give its ``extra``. Call it on every rank.

        Raises:
            FileNotFoundError: If the folder holds no save.
            ValueError: If the save is damaged, is from another model or optimizer, or was trained
                beside other frozen weights. Nothing changes.
        """
        with interrupt_deferred():
            self._may_have_ties = True
            return self._runs.load(folder)

    def _attempt(self, batch: Batch) -> StepResult | None:
        """Train on a batch. Give None if it must run again, at a lower scale of the loss."""
        with Transaction() as undo:
            if "split" in self._loss.checks.due:
                count = self._options.micro_batches
                check_split(self._loss, batch, count, self._replicas, self._planner)
            result = self._source(batch, undo)
            if self._budget:
                self._budget.note_peak()
            if not (updated := self._update(result, undo)):
                return None
        norm, skipped = updated
        return StepResult(result.loss, mx.array(result.weight), norm, result.metrics, skipped)

    def _make_planner(self) -> FixedPlan:
        options, model, advice = self._options, self._chain.model, self._advice
        if options.memory_budget is not None:
            overhead = partial(overhead_of, self._chain, options, self._replicas)
            trace = partial(_trace_to_measure, self._loss, self._chain)
            gathered = self._replicas.sharded.gathered
            compiler = self._compiler if options.compile else None
            count, state = options.micro_batches, self._chain.state
            holds = not options.update_in_backward
            step = PlannedStep(trace, compiler, overhead, state, gathered, count, holds)
            return Planner(model, int(options.memory_budget), step, advice)
        if options.remat_policy is not None:
            check_policy(model, options.remat_policy, advice)
        elif options.update_in_backward and options.micro_batches > 1:
            # Or else all micro-batches would hold all their activations at once.
            advice.given.add("uncalled blocks")
            return FixedPlan(model, nothing_saveable, advice, is_split=True)
        return FixedPlan(model, options.remat_policy, advice, options.micro_batches > 1)

    def _begin(self) -> None:
        arrays = held_arrays(self._chain.model)
        check = partial(self._check_model, len(set(map(id, arrays))) < len(arrays))
        if self._ranks:
            self._chain.begin(arrays, weights_are_new=self._ranks.begin(check))
        else:
            check()
            self._chain.begin(arrays, weights_are_new=False)

    def _check_model(self, shares_arrays: bool) -> None:
        """Mend the ties, and refuse doubtful ones."""
        model = self._chain.model
        if self._ties and (shares_arrays or self._may_have_ties):
            self._may_have_ties = True
            self._ties.retie()
            self._may_have_ties = self._ties.has_any
            if self._checks_ties and self._ties.has_any:
                refuse_copied_modules(model, _WHO)
        if self._checks_ties and not self._has_begun:
            refuse_lost_ties(model, _WHO)
        self._has_begun = True
        if not self._runs.changes.has_started:
            self._runs.note_start()


def _trace(
    call: Eager, planner: FixedPlan, chain: Chain, in_backward: bool, batch: Batch, before: Any
) -> Any:
    """Trace a micro-batch under its plan. Groups that need the norm get a pass for that first."""
    return call(batch, planner.hooks_for(batch), in_backward and chain.needs_norm, before=before)


def trust_loss(step: _Step) -> _Step:
    """Spare a train or eval step the checks of its loss, for one that is known to be right."""
    step._source.loss.checks.due.clear()
    return step


def planner_of(step: TrainStep) -> Planner:
    """Give the planner of a step that has a budget."""
    assert step._budget
    return step._budget


def _trace_to_measure(loss: ModelLoss, chain: Chain, batch: Batch, hooks: Any) -> Any:
    outcome = loss.differentiate(batch, hooks, loss.in_order and chain.needs_norm)
    return outcome.loss, [gradients for gradients, _ in outcome.passes]
