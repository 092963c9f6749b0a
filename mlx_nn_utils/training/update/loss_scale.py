"""The stage that keeps float16 gradients within their range."""

import math
from functools import partial
from typing import Any

import mlx.core as mx

from ..transaction import Transaction
from .chain import Rescale

_FIRST_SCALE, _LEAST_SCALE, _GREATEST_SCALE = 2.0**15, 2.0**-14, 2.0**40
_STEPS_TO_DOUBLE = 500


class Unscale(Rescale):
    """Has the loss multiplied by a power of two, so that float16 gradients do not round to 0.

    Gradients pass through frozen float16 weights too. ``traced`` holds the scale of this attempt.
    A batch that overflows is tried again at a lower one, so the norm must be known first. If no
    scale helps, the batch is at fault, and the next one starts from the old scale.
    """

    dtypes = (mx.float16,)
    needs_norm = True

    def __init__(self) -> None:
        self.traced = self.scale = list[mx.array]()
        self._history = (_FIRST_SCALE, 0, 0)  # The steps since it changed, and overflows in a row.

    def begin(self, weights_are_new: bool) -> None:
        self.traced[:] = [mx.array(self._history[0])]

    def retry(self) -> bool:
        scale = float(self.traced[0])
        self.traced[0] = mx.array(max(scale / 16, _LEAST_SCALE))
        return scale > _LEAST_SCALE

    def rescaled(self, gradient: mx.array) -> mx.array:
        return gradient / self.traced[0] if self.traced else gradient

    def end(self, norm: float, is_updated: bool) -> None:
        scale, steps, overflows = self._history
        if not math.isfinite(norm):
            return
        if float(self.traced[0]) < scale:
            self._history = max(scale / 2 ** min(overflows + 1, 4), _LEAST_SCALE), 0, overflows + 1
        elif steps + 1 < _STEPS_TO_DOUBLE:
            self._history = scale, steps + 1, 0
        else:
            self._history = min(2 * scale, _GREATEST_SCALE), 0, 0

    def saved(self) -> dict[str, Any]:
        return {"loss_scale": self._history}

    def load(self, fields: dict[str, Any], undo: Transaction) -> None:
        undo.protect(partial(setattr, self, "_history", self._history))
        scale, steps, overflows = fields.get("loss_scale") or self._history
        self._history = scale, steps, overflows
