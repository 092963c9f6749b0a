"""Keeping the ranks of a data-parallel run in step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.handles import node_id
from ..distributed.agreement import agree, checksum
from ..distributed.averager import Donated, GradientAverager
from ..distributed.streams import communication_stream
from ..precision import widen
from .gradients import Means


class Replicas:
    """One rank's side of the exchanges in a step.

    Each exchange that may or may not be needed is announced by a small reduction that always
    runs. So the ranks raise together, and one rank's check never meets another's gradients.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, averager: Callable[..., Any]
    ) -> None:
        self._model, self._optimizer, self._averager = model, optimizer, averager
        self._exact = GradientAverager(getattr(averager, "group", None))
        self._agreed: list[tuple[int, int]] | None = None

    def require_same_weights(self) -> None:
        """Compare the ranks' weights, if anything but a step has changed them on any rank."""
        if self._sum(self._agreed != self._identities()) == 0:
            return
        trainable = set(map(id, trees.leaves(self._model.trainable_parameters())))
        facts = [
            (name, checksum(x) + ("" if id(x) in trainable else ", frozen"))
            for name, x in trees.named_leaves(self._model.parameters())
        ]
        state = trees.named_leaves(self._optimizer.state, "optimizer.state")
        agree(
            facts + [(name, checksum(x)) for name, x in state if isinstance(x, mx.array)],
            self._exact.group,
            "[make_train_step] The ranks hold different weights",
            "Call mx.random.seed with one seed before building the model, or load the same files, "
            "on every rank.",
        )
        self.note_agreed()

    def note_agreed(self) -> None:
        """Take the present weights to be those of every rank."""
        self._agreed = self._identities()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank if the block raises on one."""
        try:
            yield
        except Exception:
            self._sum(True)
            raise
        if failures := self._sum(False):
            raise RuntimeError(
                f"[make_train_step] The step failed on {failures:.0f} other rank(s), so no rank "
                "made it. See their errors."
            )

    def average(self, means: Means, weight: float) -> tuple[Means, float]:
        """Give the means and the weight of all ranks' batches, and share batch statistics."""
        norms = [module for _, module in batch_norms(self._model) if "running_mean" in module]
        statistics = [{k: m[k] for k in ("running_mean", "running_var")} for m in norms]
        local = {"loss": means.loss, "metrics": means.metrics, "statistics": statistics}
        mx.eval(local)
        donated = Donated(means.gradients)
        means.gradients.clear()
        gradients = dict(self._averager(donated, weight=weight))
        shared = self._exact(trees.map_leaves(widen, local), weight=weight)
        for module, new in zip(norms, shared["statistics"], strict=True):
            module.update({k: value.astype(module[k].dtype) for k, value in new.items()})
        # Coming last, this also fails if a peer was lost during an earlier reduction.
        return Means(shared["loss"], shared["metrics"], gradients), self._sum(weight)

    def _identities(self) -> list[tuple[int, int]]:
        """Tell the present weights from others, without holding on to them."""
        arrays = trees.leaves([self._model.trainable_parameters(), self._model.parameters()])
        return [(id(x), node_id(x)) for x in arrays]

    def _sum(self, value: float) -> float:
        group, stream = self._exact.group, communication_stream()
        return float(mx.distributed.all_sum(mx.array(float(value)), group=group, stream=stream))


def batch_norms(model: nn.Module) -> list[tuple[str, nn.Module]]:
    """List the layers that normalise by the statistics of the batch, sorted by path."""
    found = [
        (path, module)
        for path, module in model.named_modules()
        if isinstance(module, nn.BatchNorm) and (module.training or "running_mean" not in module)
    ]
    return sorted(found, key=lambda pair: pair[0])
