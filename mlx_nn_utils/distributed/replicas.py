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

from .. import trees
from .._mlx.bits import checksum, layout
from .._mlx.handles import alias, node_id, random_key, set_random_key
from ..modules.slots import Slot
from ..modules.ties import Weights
from ..offloading.weights import checksum_of
from ..precision import cast, eval_arrays, is_float, widen
from ..state.boundary import Opaque
from .agreement import agree, from_rank, gather, gather_json
from .averager import Deferred, GradientAverager
from .sharded_layers import ShardedLayers

_PHASES = {
    "begin": "begins a train step",
    "step": "computes a train step",
    "update": "ends a train step",
    "evaluate": "calls an eval step",
    "save": "calls save",
    "load": "calls load",
}
_CODES = {zlib.crc32(name.encode()): action for name, action in _PHASES.items()}
_MESSAGE = struct.Struct("=3Id")
"""The phase, whether the rank failed, the digest and the number, in five words."""


@dataclass
class Report:
    """What a rank brings to a sync, and what it learns there."""

    facts: list[tuple[str, str]] = field(default_factory=list)
    """Named things that must be the same on all ranks."""
    cure: str = ""
    """What to do if they are not."""
    number: float = 0.0
    total: float = 0.0
    """Afterwards, the sum of all ranks' numbers."""


class Replicas(Opaque):
    """One rank's side of the exchanges in a step. With ``averager=False`` it is alone.

    Note [Rank syncs]
    All that can fail or differ on one rank stands in a block that ends with one small exchange of
    a fixed size, which always runs. It says what the rank is doing, whether it failed, and a digest
    of what the next reductions depend on. So the ranks raise together, and one rank's check never
    meets another's gradients.

    Attributes:
        are_several: Whether there are other ranks.
        is_needed: Whether there is an averager or a sharded layer. If not, a step leaves this out.
        average_in_backward: Whether ``nn.fully_shard`` weighs and averages each micro-batch's
            gradients itself.
    """

    def __init__(self, model: nn.Module, averager: Any, who: str) -> None:
        self._model, self.sharded = model, ShardedLayers(model, averager)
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
        self.are_several = self.size > 1
        self.is_needed = bool(self._averager or self.sharded)
        self.average_in_backward = self.are_several and bool(self.sharded.wrappers)

    @contextmanager
    def sync(self, phase: str) -> Iterator[Report]:
        """Raise on every rank if the block raises on one, or the ranks' reports differ."""
        report = Report()
        try:
            yield report
        except BaseException:
            if self.are_several:
                self._exchange(phase, True, Report())
            raise
        report.total = self._conclude(phase, report) if self.are_several else report.number

    @contextmanager
    def same_random_numbers(self) -> Iterator[None]:
        """Draw from the first rank's key. A rank whose own key is another gets that back after."""
        if not self.are_several:
            yield
            return
        own = alias(random_key())
        set_random_key(first := from_rank(0, own, self.group))
        yield
        if not mx.array_equal(own, first):
            set_random_key(own)

    def gathered(self, value: Any) -> list[Any]:
        """Give each rank's value, as JSON holds it."""
        return gather_json(value, self.group) if self.are_several else [value]

    def _exchange(self, phase: str, failed: bool, report: Report) -> list[Any]:
        digest = zlib.crc32(json.dumps(sorted(report.facts)).encode())
        message = _MESSAGE.pack(zlib.crc32(phase.encode()), failed, digest, report.number)
        rows: Any = gather(mx.array([struct.unpack("5I", message)], mx.uint32), self.group).tolist()
        return [_MESSAGE.unpack(struct.pack("5I", *row)) for row in rows]

    def _conclude(self, phase: str, report: Report) -> float:
        messages = self._exchange(phase, False, report)
        codes, failures, digests, numbers = zip(*messages, strict=True)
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
        if len(set(digests)) > 1:
            agree(report.facts, self.group, f"{self._who} The ranks differ", report.cure)
        return float(sum(numbers))

    def has_new_weights(self, state: Any) -> bool:
        """Tell whether anything but a step has changed this rank's weights or ``state``."""
        return self.are_several and self._agreed != _identities(self._model, state)

    def note_agreed(self, state: Any) -> None:
        """Take the present weights to be those of every rank."""
        if self.are_several:
            self._agreed = _identities(self._model, state)

    def require_same_weights(self, state: Any) -> None:
        """Compare the ranks' weights and frozen keys, and the optimizer's ``state``."""
        model, parts = self._model, self.sharded.names()
        trainable = dict(trees.named_leaves(model.trainable_parameters()))
        facts = [
            (n, (layout if n in parts else checksum_of)(x) + ("" if n in trainable else ", frozen"))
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

    def announce(
        self, report: Report, results: list[Any], gradients: Weights, written: dict[str, Slot]
    ) -> None:
        """Evaluate the loss, the metrics and the buffers, and report all that is to be averaged."""
        buffers = {name: slot.get() for name, slot in written.items()}
        eval_arrays(results, buffers)
        sent = {"the metric": results[1], "the gradient of": gradients}
        for kind, tree in {**sent, "the written buffer": buffers}.items():
            report.facts += [(f"{kind} {n}", layout(x)) for n, x in trees.named_leaves(tree)]
        report.cure = "Return the same metrics, and write the same buffers, on every rank."

    def weight_of_gradients(self, weight: float, count: int) -> float:
        """Give what the gradients of one of ``count`` micro-batches count for."""
        if not self.average_in_backward:
            return weight
        weights, counts = zip(*self.gathered([weight, count]), strict=True)
        if len(set(counts)) > 1:
            raise ValueError(
                f"{self._who} nn.fully_shard needs every rank in each micro-batch, but they have "
                f"{counts}. Give each rank at least as many rows as there are micro-batches."
            )
        return float(sum(weights))

    def average(self, gradients: Weights, weight: float) -> tuple[Weights, Callable[[], None]]:
        """Give the unevaluated means over all ranks, and a function that runs the reductions."""
        if self._averager is None:
            return gradients, lambda: None
        parts = {name: gradients.pop(name) for name in self.sharded.names() & gradients.keys()}
        deferred = Deferred(gradients)
        gradients.clear()
        weight = 1.0 if self.average_in_backward else weight
        means = dict(self._averager(deferred, weight=weight)) if deferred else {}
        return means | dict(sorted(parts.items())), deferred.wait

    def average_results(
        self, results: list[Any], written: dict[str, Slot], weight: float
    ) -> list[Any]:
        """Give the loss and metrics of all ranks, and make the ``written`` buffers the same."""
        floats = {name: slot.get() for name, slot in written.items() if is_float(slot.get())}
        named = dict(trees.named_leaves([results, floats]))
        # Sorted, since ranks may list their metrics in different orders.
        means = self._exact({name: widen(named[name]) for name in sorted(named)}, weight=weight)
        results, shared = trees.with_leaves([results, floats], map(means.get, named))
        for name, value in shared.items():
            written[name].set(cast(value, floats[name].dtype))
        for name in sorted(written.keys() - floats.keys()):  # A count has no mean of its own type.
            written[name].set(from_rank(0, written[name].get(), self.group))
        return list(results)


def _identities(model: nn.Module, state: Any) -> list[tuple[int, int]]:
    """Tell the present weights from others, without holding on to them."""
    arrays = trees.leaves([model.trainable_parameters(), model.parameters()])
    arrays += [x for x in trees.leaves(state) if getattr(x, "ndim", 0)]
    return [(id(x), node_id(x)) for x in arrays if isinstance(x, mx.array)]
