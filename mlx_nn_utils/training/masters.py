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

    Attributes:
        copies: By the weight's name. The dict is only ever changed in place.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.copies: Weights = {}
        self._rounded: Weights = {}

    def note_weights(self) -> None:
        """Take the model's present weights to be the rounded copies."""
        weights = trees.named_leaves(self._model.parameters())
        self._rounded = {name: alias(x) for name, x in weights if name in self.copies}

    def drop_replaced(self) -> None:
        """Forget the copy of each weight that anything but a step has written."""
        weights = dict(trees.named_leaves(self._model.parameters()))
        for name in list(self.copies):
            rounded = self._rounded.get(name)
            if rounded is None or name not in weights or node_id(rounded) != node_id(weights[name]):
                del self.copies[name]

    def begin(self, weights: Weights, undo: Transaction) -> None:
        """Have a copy of each 16-bit one of ``weights``, and let go of the old rounded values."""
        undo.protect(partial(self._put_back, dict(self.copies), self._rounded))
        self.drop_replaced()
        self._rounded = {}
        for name, weight in weights.items():
            if is_half(weight) and name not in self.copies:
                self.copies[name] = widen(weight)

    def replace(self, copies: Weights, undo: Transaction) -> None:
        """Take ``copies`` as those of the model's present weights."""
        undo.protect(partial(self._put_back, dict(self.copies), self._rounded))
        self._put_back(copies, {})
        self.note_weights()

    def _put_back(self, copies: Weights, rounded: Weights) -> None:
        self.copies.clear()
        self.copies.update(copies)
        self._rounded = rounded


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
