"""Warnings about a run that goes on, but likely not as its author meant."""

import warnings
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.utils import checkpoint as stock_checkpoint

from ..state.boundary import Opaque
from ..state.snapshot import Snapshot

MANY_SKIPS = 10

STOCK_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
"""MLX's modules whose ``checkpoint`` attribute turns on its own, inexact checkpointing."""

_MISLED_BY_STOCK = (nn.Dropout, nn.Dropout2d, nn.Dropout3d, nn.BatchNorm)
_STOCK_CHECKPOINTS = (
    mx.checkpoint,
    stock_checkpoint.__code__,
    *stock_checkpoint.__code__.co_consts,
)


class Advice(Opaque):
    """Gives each warning of one step function once."""

    def __init__(self, who: str) -> None:
        self.who = who
        self._given: set[str] = set()
        self._skips = 0

    def warn_once(self, topic: str, message: str) -> None:
        """Warn, unless that has been done on this ``topic``."""
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(f"{self.who} {message}", stacklevel=1)

    def note_weights(self, weights: list[float], may_be_metric: bool) -> None:
        """Warn if the weights that the loss has given so far are all what an accuracy would be."""
        if not may_be_metric or max(weights) > 1:
            self._given.add("metric as weight")
        elif "metric as weight" not in self._given:
            self._given.add("no weight")
            self.warn_once(
                "metric as weight",
                f"loss_fn's second value, {weights[0]:.3g}, looks like a metric, but is taken as "
                "the weight: what the loss is a mean over. A weight of 0 skips the step. Return "
                '(loss, None, {"name": metric}) for a metric, or (loss, weight, {}) for a weight.',
            )

    def note_step(self, skipped_for: tuple[str, str] | None) -> None:
        """Count the skipped steps in a row, each given as a topic and a reason."""
        self._skips = self._skips + 1 if skipped_for else 0
        topic, reason = skipped_for or ("", "")
        if topic == "bad update":
            self.warn_once(topic, f"A step was skipped: {reason}")
        elif self._skips >= MANY_SKIPS:
            self.warn_once(topic, f"{self._skips} steps in a row were skipped: {reason}")

    def check_checkpoints(self, model: nn.Module, reads: Snapshot, modules: list[Any]) -> None:
        """Warn if the loss may put a layer under stock checkpointing that it gets wrong."""
        stacks = {id(m) for m in modules if isinstance(m, STOCK_STACKS) and m.checkpoint}
        if stacks:  # The step makes the model's own ones exact.
            stacks -= set(map(id, model.modules()))
        if not stacks and not any(
            used is stock for used in reads.met for stock in _STOCK_CHECKPOINTS
        ):
            return
        for module in modules:
            if isinstance(module, _MISLED_BY_STOCK) and module.training and _is_active(module):
                self.warn_once(
                    "stock checkpoint",
                    f"The loss uses MLX's own checkpoint, and {type(module).__name__} in training "
                    "mode. Inside such a checkpoint, that gives wrong gradients or statistics. Use "
                    "checkpoint_inplace, remat or remat_policy in its place.",
                )


def _is_active(module: nn.Module) -> bool:
    return bool(getattr(module, "_p_1", 0) != 1)
