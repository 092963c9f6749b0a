"""One call that trains: on one process or many, compiled or not, in one piece or several."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from os import PathLike
from typing import Any, Literal, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.limits import BufferCache, within_working_set
from ..modules.ties import Ties
from ..planning.plan import Plan
from ..policies import Policy
from ..state.boundary import Opaque
from .advice import Advice
from .arguments import Options, check_budget, require_kinds
from .batches import Batch, split_batch
from .budget import Budget
from .compiled import Compiled, Eager
from .in_backward import BackwardUpdate
from .losses import Seed, differentiate
from .masters import LossScale, Masters
from .passes import BatchPass
from .recomputing import check_policy
from .replicas import Replicas
from .rule import Rule
from .saving import SavedRuns
from .shards import Shards
from .transaction import Transaction, interrupt_deferred
from .update import Update, WholeUpdate

_WHO = "[make_train_step]"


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
    tied: bool = True,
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
        micro_batches: The number of pieces to split the batch into, along its first axis.
        max_grad_norm: If given, larger gradients are scaled down to this norm.
        averager: A :class:`GradientAverager`, or False for no averaging. By default one over all
            ranks.
        compile: Whether to compile. A change made in Python between steps is honoured either way.
        tied: Whether one array in two trainable places is one weight. False trains them apart.
        update_in_backward: Update each block as soon as its gradient exists, and free that. A step
            whose loss is finite may then leave out only those weights whose gradient is not.
        master_weights: Keep float32 copies and optimizer state for 16-bit weights. For float16,
            also scale the loss.
        shard_state: Give each rank the optimizer's state for its share of the weights only.
        memory_budget: The bytes that a step may take above the weights and the optimizer's state.
            It recomputes as little as fits, and ``step.plan`` shows what.

    Example:
        >>> from mlx.optimizers import SGD
        >>> model = nn.Linear(2, 1)
        >>> step = make_train_step(model, lambda m, x: m(x).square().mean(), SGD(0.1))
        >>> first, second = step(mx.ones((4, 2))), step(mx.ones((4, 2)))
        >>> (second.loss < first.loss).item(), second.weight.item(), second.skipped
        (True, 4.0, False)
    """
    require_kinds(_WHO, model=model, loss_fn=loss_fn, optimizer=optimizer, averager=averager)
    options = Options(micro_batches, max_grad_norm, update_in_backward, master_weights, shard_state)
    advice, replicas = Advice(_WHO), Replicas(model, averager, _WHO)
    options.check(_WHO, model, replicas.parted, averages=averager is not False)
    if memory_budget is not None:
        check_budget(_WHO, memory_budget, remat_policy, replicas.parted)
    if remat_policy is not None:
        check_policy(model, remat_policy, advice)
    masters, scale = (Masters(model), LossScale(model)) if master_weights else (None, None)
    is_sharded = shard_state and replicas.are_several
    shards = Shards(model, optimizer, tied, masters, replicas.group) if is_sharded else None
    rule = Rule(model, optimizer, tied, masters, shards, compile, advice)
    weighs_shards = replicas.are_several and replicas.parted.wrappers
    seed = Seed(scale.factor if scale else [], replicas.parted.share if weighs_shards else None)
    piece = partial(
        differentiate, model, loss_fn, remat_policy, tied, seed, update_in_backward, advice
    )
    budget = None
    if memory_budget is not None:
        budget = Budget(int(memory_budget), piece, rule, options, replicas.size)
    call = budget or (Compiled if compile else Eager)(partial(piece, nullcontext), advice)
    return TrainStep(
        rule,
        options,
        BatchPass(model, call, micro_batches, replicas, advice, True, lazy=update_in_backward),
        BackwardUpdate(rule, replicas)
        if update_in_backward
        else WholeUpdate(rule, replicas, max_grad_norm, scale),
        SavedRuns(rule, loss_fn, scale, replicas),
        Ties(model) if tied else None,
        scale,
        replicas,
        budget,
    )


@dataclass(eq=False, repr=False)
class TrainStep(Opaque):
    """What :func:`make_train_step` gives. It checks all that can fail, and only then commits."""

    _rule: Rule
    _options: Options
    _batch_pass: BatchPass
    _update: Update
    _runs: SavedRuns
    _ties: Ties | None
    _loss_scale: LossScale | None
    _replicas: Replicas
    _budget: Budget | None

    def __post_init__(self) -> None:
        self._model, self._optimizer = self._rule.model, self._rule.optimizer
        self._cache = BufferCache()

    def __call__(self, /, *batch: Any, **named_batch: Any) -> StepResult:
        """Train on one batch. All arguments go to the loss, after the model."""
        holding = self._budget.holding((batch, named_batch)) if self._budget else nullcontext()
        with interrupt_deferred(), within_working_set(), holding:
            self._begin()
            result = self._attempt((batch, named_batch))
            # Only now that the snapshots are gone can the old weights be freed as the new come.
            if not result.skipped:
                self._update.finish()
            self._replicas.note_agreed(self._model, self._optimizer)
            self._cache.note_shapes(trees.leaves([batch, named_batch]))
        return result

    @property
    def plan(self) -> Plan | None:
        """What ``memory_budget`` chose for the last batch, if anything. It prints as a table."""
        return self._budget.plan if self._budget else None

    def least_budget(self, /, *batch: Any, **named_batch: Any) -> int:
        """Measure the least ``memory_budget`` in which such a batch fits, and train nothing."""
        if not self._budget:
            raise ValueError(f"{_WHO} This step does not plan. Make it with a memory_budget.")
        return self._budget.least(
            split_batch((batch, named_batch), self._options.micro_batches, _WHO)[0].batch
        )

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
            self._runs.save(folder, extra, before=self._retie)

    def load(self, folder: str | PathLike[str]) -> Any:
        """Go on from the save in ``folder``, and give its ``extra``. Call it on every rank.

        Raises:
            FileNotFoundError: If the folder holds no save.
            ValueError: If the save is damaged, or from another model or optimizer. Nothing changes.
        """
        with interrupt_deferred():
            extra = self._runs.load(folder)
            self._rule.forget()
            if self._ties:
                self._ties.note()
        return extra

    def _retie(self) -> None:
        if self._ties:
            self._ties.retie()

    def _begin(self) -> None:
        with self._replicas.together("begin") as report:
            self._retie()
            self._options.check_dtypes(_WHO, self._model)
            self._runs.note_start()
            if self._loss_scale:
                self._loss_scale.begin()
            report.number = self._replicas.has_new_weights(self._model, self._optimizer)
            report.facts, report.cure = self._options.facts(), "Pass it on every rank, or on none."
        if report.total:
            shards = self._rule.shards
            self._replicas.require_same_weights(
                self._model, {} if shards else self._optimizer.state
            )
            if shards:
                shards.find_owners()
            self._replicas.note_agreed(self._model, self._optimizer)

    def _attempt(self, batch: Batch) -> StepResult:
        with Transaction() as transaction:
            seen = self._batch_pass(batch, transaction)
            if self._budget:
                self._budget.note_peak()
            norm, reason = self._update.attempt(seen, transaction)
            self._rule.advice.note_step(reason)
            (transaction.skip if reason else transaction.commit)()
        loss, metrics, _ = seen.means
        return StepResult(loss, mx.array(seen.total), norm, metrics, bool(reason))
