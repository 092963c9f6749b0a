"""The weighted means of a batch over its micro-batches, a group of weights at a time.

Note [Lockstep]
Each micro-batch is traced whole, but is evaluated only as far as the first group of weights needs.
With all weights in one group, that is ordinary accumulation. With many, the micro-batches go
through the backward pass side by side, and only one group has gradients and sums at any time. Its
sums are made a weight at a time, and not before there are two gradients to add.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ... import trees
from ..._mlx.handles import random_key
from ...distributed.replicas import Replicas
from ...modules.blocks import blocks_by_path
from ...modules.ties import Weights
from ...norms import FINE, in_fine_parts, in_parts
from ...offloading.files import watched
from ...offloading.readers import reach, sharing_reads
from ...precision import add, eval_arrays, float64_safe, widen, zeros_like
from ...recompute.scanned_module import ScannedModule
from ...state.boundary import Opaque
from ...state.entries import modules_among
from ...state.snapshot import Snapshot, snapshot_of_call
from ..transaction import Transaction
from .batches import Batch, MicroBatch, split_batch
from .losses import Milestones, ModelLoss, Outcome, vouches_for_weight
from .splitting import refuse_batch_norms
from .weighting import refuse_metric_by_trial

Groups = list[list[str]]
"""The names of the weights, in the groups and the order in which their gradients are evaluated."""


class _Pending(NamedTuple):
    """What is left of one micro-batch's backward pass."""

    milestones: deque[Any]
    reached: set[str]
    gradients: Weights
    sums: Weights


class Gradients:
    """The mean gradients of one backward pass over all micro-batches.

    Attributes:
        means: Unevaluated at first. Taking a group out frees it.
    """

    def __init__(self, in_lockstep: bool) -> None:
        self.means: Weights = {}
        self._in_lockstep = in_lockstep
        self._first: Weights = {}
        self._pending: list[_Pending] = []
        self._reductions: dict[str, Callable[[], None]] = {}

    def add(self, own: Weights, terms: Weights, milestones: Milestones, is_last: bool) -> None:
        """Add a micro-batch. The last one is left to the averaging, which then overlaps it."""
        if waits := self._in_lockstep and not self._pending:
            self._first = dict(terms)
        self.means = {n: add(self.means[n], x) for n, x in terms.items()} if self.means else terms
        gradients = dict(own) if self._in_lockstep else {}
        sums = {} if is_last or waits else dict(self.means)
        self._pending.append(_Pending(deque(milestones), set(), gradients, sums))

    def average(self, groups: Groups, replicas: Replicas, weight: float) -> None:
        """Turn this rank's means into those of all ranks."""
        if replicas.average_in_backward:  # It uses the connection, so it must end first.
            self._pending[-1].sums.update(self.means)
        for group in filter(None, groups):
            means, reduce = replicas.average({name: self.means.pop(name) for name in group}, weight)
            self.means |= means
            self._reductions[group[0]] = reduce

    def evaluate(self, group: list[str], also: Any = (), is_final: bool = True) -> None:
        """Take each micro-batch's backward pass as far as ``group``, and evaluate its sums."""
        for milestones, reached, gradients, sums in self._pending:
            # A weight's name comes after its gradient's barrier, and one of each layer is enough.
            layers = {name.rpartition(".")[0] for name in group} - reached
            while milestones and layers:
                if isinstance(milestone := milestones.popleft(), str):
                    reached.add(layer := milestone.rpartition(".")[0])
                    layers.discard(layer)
                else:
                    reach(milestone, also)
                    also = ()
            if own := [gradients.pop(name) for name in group if name in gradients]:
                eval_arrays(also, own)
            del own
            self._evaluate_sums({name: sums.pop(name) for name in group if name in sums}, also)
        if is_final and group and group[0] in self._reductions:
            self._reductions.pop(group[0])()
        self._evaluate_sums({name: self.means[name] for name in group if is_final}, also)
        eval_arrays(also)

    def _evaluate_sums(self, sums: Weights, also: Any) -> None:
        if self._in_lockstep:
            for part in in_fine_parts({name: x.size for name, x in sums.items()}):
                eval_arrays([self._first.pop(name) for name in part if name in self._first])
                eval_arrays([sums[name] for name in part])
        elif sums:
            eval_arrays(also, list(sums.values()))

    def take(self, group: list[str]) -> Weights:
        """Evaluate a group's means, and give them away."""
        self.evaluate(group)
        return {name: self.means.pop(name) for name in group}


class BatchResult(NamedTuple):
    """The evaluated loss and metrics of a batch, and its backward passes."""

    loss: mx.array
    metrics: Any
    weight: float
    groups: Groups
    passes: list[Gradients]


@dataclass(eq=False, repr=False)
class GradientSource(Opaque):
    """Runs a loss over a batch.

    Attributes:
        trace: Gives the :class:`Outcome` of a micro-batch, and first shows ``before`` its state.
        phase: "step", or "evaluate" if the trace puts all modules into eval mode.
    """

    loss: ModelLoss
    trace: Callable[..., Outcome]
    micro_batches: int
    replicas: Replicas
    phase: str = "step"

    def __call__(self, batch: Batch, undo: Transaction) -> BatchResult:
        """Evaluate the loss, the metrics and the first group. Modules' changes go into ``undo``."""
        state = ModuleState(self, undo)
        result = self._means(batch, state)
        for gradients in result.passes:
            # Evaluated together with the norm, the backward pass would hold more activations.
            gradients.evaluate(result.groups[0], [result.loss, result.metrics, state.arrays()])
        return result

    def _means(self, batch: Batch, state: "ModuleState") -> BatchResult:
        """Give the means over the micro-batches, of which the last is not yet evaluated."""
        parts = split_batch(batch, self.micro_batches, self.loss.who)
        is_split = self.micro_batches > 1
        results: Any = None
        weights, counts = list[float](), list[float]()
        for part, outcome in zip(parts, self._outcomes(parts, state), strict=True):
            milestones = deque(outcome.forward)
            outcome.forward.clear()  # A read that is held on to stays in memory.
            while milestones:
                reach(milestones.popleft())
            weights.append(self._weight(outcome, part))
            counts.append(self._weight_of_gradients(weights[-1], len(parts)))
            metrics = {} if outcome.metrics is None else outcome.metrics
            terms = _term([outcome.loss, metrics], weights[-1], is_split)
            if results is None:
                results, groups = terms, self._groups(*outcome.passes[0])
                passes = [Gradients(is_split and self.loss.in_order) for _ in outcome.passes]
            else:
                results = added(results, terms, self.loss.who, "micro-batches")
            for gradients in passes:  # Held on to, these would outlive their addition.
                own, backward = outcome.passes.pop(0)
                added_up = _term(own, counts[-1], is_split)
                gradients.add(own if counts[-1] else {}, added_up, backward, part is parts[-1])
                del own, added_up, backward
                if part is not parts[-1]:
                    gradients.evaluate(groups[0], [results, state.arrays()], is_final=False)
        for gradients in passes if is_split else ():
            gradients.means = divided(gradients.means, sum(counts))
        loss, metrics = divided(results, sum(weights)) if is_split else results
        return BatchResult(loss, metrics, sum(weights), groups, passes)

    def _weight_of_gradients(self, weight: float, count: int) -> float:
        return weight

    def _outcomes(self, parts: list[MicroBatch], state: "ModuleState") -> Iterator[Outcome]:
        """Trace each micro-batch in its turn; or all at once, if they share reads from disk."""
        if len(parts) == 1:
            yield self._traced(parts[0], state)
            return
        with sharing_reads() as reads:
            traced = deque([self._traced(parts[0], state)])
            traced += [self._traced(part, state) for part in parts[1:] if reads]
        _interleave(traced)
        for part in parts:
            yield traced.popleft() if traced else self._traced(part, state)

    def _traced(self, part: MicroBatch, state: "ModuleState") -> Outcome:
        outcome = self.trace(part.batch, before=state.note)
        if self.loss.in_order or watched.get():  # Until then, the loss holds on to the head.
            outcome.forward.append(outcome.loss)
        return outcome

    def _groups(self, gradients: Weights, milestones: Milestones) -> Groups:
        """Group the weights by layer as they are reached; for several micro-batches, by block."""
        if not self.loss.in_order or not gradients:
            return [list(gradients)]
        paths = blocks_by_path(self.loss.model, ScannedModule) if self.micro_batches > 1 else {}
        units: dict[str, list[str]] = {}
        for name in dict.fromkeys([*(m for m in milestones if isinstance(m, str)), *gradients]):
            block = next((path for path in paths if name.startswith(f"{path}.")), None)
            units.setdefault(block or name.rpartition(".")[0], []).append(name)
        sizes = {unit: sum(gradients[name].size for name in own) for unit, own in units.items()}
        # The head is a group by itself, so that each micro-batch is soon rid of its logits.
        order = list(units)
        head = next((i for i, unit in enumerate(order) if unit in paths), 0)
        parts = [order[:head], *in_parts(order[head:], sizes, FINE)]
        return [[name for unit in part for name in units[unit]] for part in parts if part]

    def _weight(self, outcome: Outcome, part: MicroBatch) -> float:
        weight = float(part.rows if outcome.weight is None else outcome.weight)
        if not 0 <= weight < math.inf:
            raise ValueError(
                f"{self.loss.who} loss_fn gave the weight {weight}. The second value must be what "
                "the loss is a mean over, such as a count of tokens; metrics come third."
            )
        loss, is_weighed = self.loss, self.replicas.are_several or self.phase == "evaluate"
        if part.doubt and outcome.weight is None and is_weighed and "rows" in loss.checks.due:
            raise ValueError(
                f"{loss.who} Batches count by their rows, but this one's are unclear: "
                f"{part.doubt}. Or return (loss, rows) from loss_fn."
            )
        has_no_graph = not (outcome.weight is None or isinstance(outcome.weight, mx.array))
        if has_no_graph and "number as weight" in loss.checks.due:
            if not vouches_for_weight(outcome.metrics):
                before = snapshot_of_call(loss.model, loss.fn, part.batch)
                refuse_metric_by_trial(
                    loss.model, lambda: float(loss.evaluate(part.batch).weight), before, loss.who
                )
            loss.checks.due.remove("number as weight")
        return weight


class ModuleState:
    """The modules that a loss reaches, inside its model or not.

    Attributes:
        watch: If set, it is shown them before the loss runs.
    """

    def __init__(self, source: GradientSource, undo: Transaction) -> None:
        self._source, self._undo = source, undo
        self._modules: list[nn.Module] = []
        self.watch: Callable[[list[nn.Module]], None] | None = None

    def note(self, reads: Snapshot) -> None:
        """Protect and check them, before the first micro-batch."""
        if self._modules:
            return
        source, self._modules = self._source, modules_among(reads.places)
        self._undo.protect(partial(reads.restore_within, self._modules))
        if self.watch:
            self.watch(self._modules)
        source.loss.checks.modules = self._modules
        if source.micro_batches > 1:
            refuse_batch_norms(source.loss, self._modules, source.phase == "step")

    def arrays(self) -> list[Any]:
        """Give what to evaluate, so that no graph grows from step to step."""
        held = [x for m in self._modules for x in dict.values(m) if not isinstance(x, nn.Module)]
        return [held, random_key()]


def _interleave(outcomes: Iterable[Outcome]) -> None:
    """Give the first micro-batch the milestones of all, so that they advance side by side."""
    passes = ([outcome.forward, *(own for _, own in outcome.passes)] for outcome in outcomes)
    for lists in zip(*passes, strict=True):
        merged = [each for turn in zip_longest(*lists) for each in turn if each is not None]
        for milestones in lists:
            milestones.clear()
        lists[0].extend(merged)


def _term(means: Any, weight: float, is_split: bool) -> Any:
    """Give what a micro-batch adds. The means of a weight of 0 are 0 / 0, and count for nothing."""
    means = means if weight else trees.map_leaves(zeros_like, means)
    return weighted(means, weight) if is_split else means


def weighted(means: Any, weight: float) -> Any:
    """Turn a tree of means into sums, in at least float32."""
    return trees.map_leaves(float64_safe(lambda x: widen(x) * weight), means)


def divided(sums: Any, weight: float) -> Any:
    """Turn a tree of sums into means, which are 0 where there is no weight."""
    return trees.map_leaves(float64_safe(lambda x: x / (weight or 1)), sums)


def added(one: Any, other: Any, who: str, of_what: str) -> Any:
    """Add two trees of sums, or raise if their metrics do not match."""

    def add_pair(path: str, pair: list[mx.array]) -> mx.array:
        if pair[0].shape != pair[1].shape:
            raise ValueError(
                f"{who} A metric has the shapes {pair[0].shape} and {pair[1].shape} in two "
                f"{of_what}. Reduce it to a mean over the rows."
            )
        return add(*pair)

    return trees.zip_map(add_pair, [one, other], f"{who} The metrics of all {of_what}")
