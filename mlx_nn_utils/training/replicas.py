"""Keeping the ranks of a data-parallel run in step."""

import json
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.handles import node_id
from ..distributed.agreement import agree, checksum, from_rank, gather, gather_text, layout
from ..distributed.averager import Deferred, Donated, GradientAverager
from ..modules.slots import Slot
from ..modules.ties import Weights
from ..precision import cast, eval_arrays, is_float, widen
from .losses import Means
from .optimizers import describe_settings
from .parted import Parted

_OCCASIONS = {
    "begin": "begins a train step",
    "step": "computes a train step",
    "update": "ends a train step",
    "evaluate": "calls an eval step",
    "save": "calls save",
    "load": "calls load",
}
_CODES = {zlib.crc32(name.encode()): action for name, action in _OCCASIONS.items()}


@dataclass
class Report:
    """What a rank brings to a meeting, and what it learns there."""

    facts: list[tuple[str, str]] = field(default_factory=list)
    """Named things that must be the same on all ranks."""
    cure: str = ""
    """What to do if they are not."""
    number: float = 0.0
    total: float = 0.0
    """Afterwards, the sum of all ranks' numbers."""


class Replicas:
    """One rank's side of the exchanges in a step. With ``averager=False`` it is alone.

    Note [Meetings]
    All that can fail or differ on one rank stands in a block that ends with one small exchange of
    a fixed size, which always runs. It says what the rank is doing, whether it failed, and a digest
    of what the next reductions depend on. So the ranks raise together, and one rank's check never
    meets another's gradients.
    """

    def __init__(self, model: nn.Module, averager: Any, who: str) -> None:
        self.parted = Parted(model, averager)
        if averager is None and mx.distributed.init().size() > 1:
            averager = GradientAverager()
        self._averager: Callable[..., Any] | None = averager or None
        self._who = who
        self._agreed: list[tuple[int, int]] | None = None
        self.rank, self.size = 0, 1
        if self._averager:
            self._exact = GradientAverager(getattr(averager, "group", None))
            self.group = self._exact.group
            self.rank, self.size = self.group.rank(), self.group.size()

    @property
    def are_several(self) -> bool:
        """Whether there are other ranks."""
        return self.size > 1

    @contextmanager
    def together(self, occasion: str) -> Iterator[Report]:
        """Raise on every rank if the block raises on one, or the ranks' reports differ."""
        report = Report()
        try:
            yield report
        except BaseException:
            if self.are_several:
                self._meet(occasion, True, Report())
            raise
        report.total = self._conclude(occasion, report) if self.are_several else report.number

    @contextmanager
    def updating(self, optimizer: Optimizer, max_grad_norm: float | None) -> Iterator[Report]:
        """Meet after the block has called the optimizer. A rank that refuses gives a number."""
        with self.together("update") as report:
            yield report
            if self.are_several:
                report.facts = [
                    *describe_settings(optimizer),
                    ("max_grad_norm", str(max_grad_norm)),
                ]
                report.cure = "Make the same changes to the optimizer on every rank."

    def _meet(self, occasion: str, failed: bool, report: Report) -> list[Any]:
        digest = zlib.crc32(json.dumps(sorted(report.facts)).encode())
        number = struct.unpack("2I", struct.pack("d", report.number))
        mine = mx.array([[zlib.crc32(occasion.encode()), int(failed), digest, *number]], mx.uint32)
        rows: Any = gather(mine, self.group).tolist()
        return list(rows)

    def _conclude(self, occasion: str, report: Report) -> float:
        codes, failures, digests, *number = zip(*self._meet(occasion, False, report), strict=True)
        for rank, code in enumerate(codes):
            if code != codes[0]:
                first, other = (_CODES.get(c, "does something else") for c in (codes[0], code))
                raise RuntimeError(
                    f"{self._who} The ranks are out of step: rank 0 {first} while rank {rank} "
                    f"{other}. Make the same calls on every rank, equally often."
                )
        if any(failures):
            raise RuntimeError(
                f"{self._who} The call failed on {sum(failures)} other rank(s), first on rank "
                f"{failures.index(1)}, so no rank made it. See their errors."
            )
        halves = zip(*number, strict=True)
        total = float(sum(struct.unpack("d", struct.pack("2I", *pair))[0] for pair in halves))
        is_called_off = occasion == "update" and total
        if len(set(digests)) > 1 and not is_called_off:
            agree(report.facts, self.group, f"{self._who} The ranks differ", report.cure)
        return total

    def has_new_weights(self, model: nn.Module, optimizer: Optimizer) -> bool:
        """Tell whether anything but a step has changed this rank's weights or optimizer state."""
        return self.are_several and self._agreed != _identities(model, optimizer)

    def note_agreed(self, model: nn.Module, optimizer: Optimizer) -> None:
        """Take the present weights to be those of every rank."""
        if self.are_several:
            self._agreed = _identities(model, optimizer)

    def require_same_weights(self, model: nn.Module, state: Any) -> None:
        """Compare the ranks' weights and frozen keys, and the optimizer's ``state``."""
        trainable = dict(trees.named_leaves(model.trainable_parameters()))
        parts = self.parted.names()
        facts = [
            (n, (layout if n in parts else checksum)(x) + ("" if n in trainable else ", frozen"))
            for n, x in trees.named_leaves(model.parameters())
        ]
        named = trees.named_leaves({} if parts else state, "optimizer.state")
        agree(
            facts + [(name, checksum(x)) for name, x in named if getattr(x, "ndim", 0)],
            self.group,
            f"{self._who} The ranks hold different weights",
            "Call mx.random.seed with one seed before building the model, or load the same files, "
            "on every rank. An optimizer that has been under shard_state=True must stay so.",
        )

    def prepare_average(self, report: Report, means: Means, written: dict[str, Slot]) -> None:
        """Evaluate all but the gradients, and report what the averaging will send."""
        if not self.are_several:
            return
        buffers = {name: slot.get() for name, slot in written.items()}
        eval_arrays(means.loss, means.metrics, buffers)
        sent = {"the metric": means.metrics, "the gradient of": means.gradients}
        for kind, tree in {**sent, "the written buffer": buffers}.items():
            report.facts += [(f"{kind} {n}", layout(x)) for n, x in trees.named_leaves(tree)]
        report.cure = "Return the same metrics, and write the same buffers, on every rank."

    def average_gradients(self, gradients: Weights, weight: float) -> Weights:
        """Empty ``gradients``, and give their means over all ranks' batches."""
        if self._averager is None:
            return gradients
        parts: Weights = {}
        if self.parted.wrappers:  # Their backward pass uses the connection, and does the weighting.
            eval_arrays(gradients)
            parts = {name: gradients.pop(name) for name in self.parted.names() & gradients.keys()}
            weight = 1.0
        donated = Donated(gradients)
        gradients.clear()
        means = dict(self._averager(donated, weight=weight)) if donated else {}
        return means | dict(sorted(parts.items()))

    def average_later(
        self, gradients: Weights, weight: float
    ) -> tuple[Weights, Callable[[], None]]:
        """Give the means unevaluated, and a function that waits for their reductions."""
        deferred = Deferred(gradients)
        if self._averager is None:
            return gradients, deferred.wait
        gradients.clear()
        return dict(self._averager(deferred, weight=weight)), deferred.wait

    def in_one_order(self, names: list[str]) -> list[str]:
        """Give ``names`` in the first rank's order."""
        if not self.are_several:
            return names
        return list(json.loads(gather_text(json.dumps(names), self.group)[0]))

    def average_results(
        self, means: Means, written: dict[str, Slot], weight: float
    ) -> tuple[mx.array, Any]:
        """Give the loss and metrics of all ranks, and make the ``written`` buffers the same."""
        if not self.are_several:
            return means.loss, means.metrics
        floats = {name: slot.get() for name, slot in written.items() if is_float(slot.get())}
        local = [means.loss, *_by_name(means.metrics), *_by_name(floats)]
        loss, *shared = self._exact([widen(x) for x in local], weight=weight)
        metrics, rest = _from_names(means.metrics, shared)
        for name, value in _from_names(floats, rest)[0].items():
            written[name].set(cast(value, floats[name].dtype))
        for name in sorted(written.keys() - floats.keys()):  # A count has no mean of its own type.
            written[name].set(from_rank(0, written[name].get(), self.group))
        return loss, metrics


def _by_name(tree: Any) -> list[mx.array]:
    """List the leaves in an order that does not depend on the order of keys."""
    return [leaf for _, leaf in sorted(trees.named_leaves(tree), key=lambda pair: pair[0])]


def _from_names(tree: Any, values: list[mx.array]) -> tuple[Any, list[mx.array]]:
    """Undo :func:`_by_name` with the first of ``values``, and give the others too."""
    names = [name for name, _ in trees.named_leaves(tree)]
    order = sorted(range(len(names)), key=names.__getitem__)
    placed = dict(zip(order, values, strict=False))
    return trees.with_leaves(tree, map(placed.get, range(len(names)))), values[len(names) :]


def _identities(model: nn.Module, optimizer: Optimizer) -> list[tuple[int, int]]:
    """Tell the present weights from others, without holding on to them."""
    arrays = trees.leaves([model.trainable_parameters(), model.parameters()])
    arrays += [x for x in trees.leaves(optimizer.state) if getattr(x, "ndim", 0)]
    return [(id(x), node_id(x)) for x in arrays if isinstance(x, mx.array)]
