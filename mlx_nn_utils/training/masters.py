"""Training 16-bit weights: their float32 copies, and the scale of a float16 model's loss."""

import math
from functools import partial

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, node_id
from ..modules.ties import Weights
from ..precision import widen
from ..state.boundary import Opaque
from .transaction import Transaction

_FIRST_SCALE, _LEAST_SCALE, _GREATEST_SCALE = 2.0**15, 2.0**-14, 2.0**40
_STEPS_TO_DOUBLE = 500


def is_half(array: mx.array) -> bool:
    """Tell whether ``array`` is float16 or bfloat16."""
    return array.dtype in (mx.float16, mx.bfloat16)


def has_float16(model: nn.Module) -> bool:
    """Tell whether any weight, frozen or not, makes the model compute in float16."""
    return any(x.dtype == mx.float16 for x in trees.leaves(model.parameters()))


class Masters(Opaque):
    """The float32 copies of a model's 16-bit weights.

    A weight that anything but a step writes replaces its copy. But a write after each step, such as
    clipping, would then undo all that the copy gathers. So from the second step in a row, only the
    entries that were changed are replaced.

    Attributes:
        copies: By the weight's name. The dict is only ever changed in place.
        writes: For a weight that was written lately: 0 if since the last step, 1 if before it.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.copies: Weights = {}
        self.writes: dict[str, int] = {}
        self._rounded: Weights = {}

    def note_weights(self) -> None:
        """Take the model's present weights to be the rounded copies."""
        weights = trees.named_leaves(self._model.parameters())
        self._rounded = {name: alias(x) for name, x in weights if name in self.copies}

    def take_writes(self) -> None:
        """Bring the copies up to date with the model."""
        weights = dict(trees.named_leaves(self._model.parameters()))
        for name, copy in list(self.copies.items()):
            weight, rounded = weights.get(name), self._rounded.get(name)
            if weight is None or not is_half(weight) or weight.shape != copy.shape:
                del self.copies[name]
            elif rounded is None or node_id(rounded) != node_id(weight):
                is_kept = (copy.astype(weight.dtype) == weight) & (self.writes.get(name) == 1)
                self.copies[name], self.writes[name] = mx.where(is_kept, copy, weight), 0
        self.note_weights()

    def begin(self, weights: Weights, undo: Transaction) -> None:
        """Have a copy of each 16-bit one of ``weights``, and let go of the old rounded values."""
        self._protect(undo)
        self.take_writes()
        self._rounded, self.writes = {}, {name: 1 for name, age in self.writes.items() if not age}
        for name, weight in weights.items():
            if is_half(weight) and name not in self.copies:
                self.copies[name] = widen(weight)

    def replace(self, copies: Weights, writes: dict[str, int], undo: Transaction) -> None:
        """Take ``copies`` as those of the model's present weights."""
        self._protect(undo)
        self._put(copies, writes, {})
        self.note_weights()

    def _protect(self, undo: Transaction) -> None:
        undo.protect(partial(self._put, dict(self.copies), dict(self.writes), self._rounded))

    def _put(self, copies: Weights, writes: dict[str, int], rounded: Weights) -> None:
        self.copies.clear()
        self.copies.update(copies)
        self.writes, self._rounded = writes, rounded


class LossScale(Opaque):
    """The power of two that keeps float16 gradients from rounding to 0.

    Attributes:
        factor: Holds it as an array, so that a compiled step takes it as an input.
        history: The scale, the steps since it changed, and the overflows in a row.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.factor: list[mx.array] = []
        self.history = (_FIRST_SCALE, 0, 0)

    @property
    def value(self) -> float:
        """What this step's gradients are multiplied by."""
        return self.history[0] if self.factor else 1.0

    def begin(self) -> None:
        """Set the factor for a step."""
        self.factor[:] = [mx.array(self.history[0])] if has_float16(self._model) else []

    def adapt(self, loss: float, norm: float) -> bool:
        """Learn from a step. Tell whether it overflowed, so that the scale has fallen."""
        scale, steps, overflows = self.history
        if not self.factor or not math.isfinite(loss):
            return False
        if not math.isfinite(norm):
            self.history = (max(scale / 2 ** min(overflows + 1, 4), _LEAST_SCALE), 0, overflows + 1)
        elif steps + 1 < _STEPS_TO_DOUBLE:
            self.history = (scale, steps + 1, 0)
        else:
            self.history = (min(2 * scale, _GREATEST_SCALE), 0, 0)
        return self.history[0] < scale
