"""Noticing that a compiled step keeps being traced, and finding out why."""

from collections import deque
from typing import Any

from ..advice import Advice
from ..state.describe import Facts, describe, first_difference
from ..state.snapshot import Snapshot

# Traces add to a debt and reuses pay it off. New shapes are expected at first, so they count less.
_NEW_SHAPES, _SAME_SHAPES, _REUSE = 1.0, 4.0, -0.25
_TOO_MUCH = 32.0

_UNREPEATABLE = (
    "the call draws from Python's or NumPy's generator, or leaves new objects behind. Draw with "
    "mx.random, or do that outside the step"
)


class Retraces:
    """Warns once when traces keep recurring.

    Attributes:
        reuses: The calls since the last trace that needed none.
    """

    def __init__(self, advice: Advice) -> None:
        self._advice = advice
        self._debt, self.reuses = 0.0, 0
        self._known: deque[int] = deque(maxlen=256)
        self._last: Facts | None = None

    def note_trace(self, state: Snapshot, arguments: list[Any]) -> None:
        """Count a trace of ``state``."""
        self._debt, self.reuses = max(self._debt + _REUSE * self.reuses, 0), 0
        digest = hash(tuple(getattr(leaf, "shape", None) for leaf in arguments))
        self._debt += _SAME_SHAPES if digest in self._known else _NEW_SHAPES
        self._known.append(digest)
        if "retraces" in self._advice.given or self._debt < _TOO_MUCH - _SAME_SHAPES:
            return
        before, self._last = self._last, describe(state, {id(arguments): "the batch's leaves"})
        if before is not None and self._debt >= _TOO_MUCH:
            change = first_difference(before, self._last)
            cure = (
                "Pad batches to a few shapes, hold a changing number in an mx.array, and mark what "
                "is only logged with mlx_nn_utils.opaque"
            )
            self._advice.warn_once(
                "retraces",
                "The step is traced again and again, which is slow: "
                f"{f'{change}. {cure}' if change else _UNREPEATABLE}, or pass compile=False.",
            )
