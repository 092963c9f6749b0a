"""The way of updating that takes all gradients at once, and changes all weights or none."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import mlx.core as mx

from .. import trees
from .._mlx.handles import alias
from .._mlx.limits import ceiling
from ..modules.ties import Weights
from ..precision import eval_arrays
from ..state.boundary import Opaque
from . import reasons
from .masters import LossScale
from .norm import gradient_norm, in_parts
from .passes import Seen
from .reasons import Reason
from .replicas import Replicas
from .rule import Rule
from .transaction import Transaction

_ALWAYS_ROOM = 32 * 2**20
"""Old and new values of up to this many bytes are simply held side by side."""


class Update(Protocol):
    """A step's way from the gradients to new weights."""

    def attempt(self, seen: Seen, undo: Transaction) -> tuple[mx.array, Reason | None]:
        """Update within the transaction ``undo``. Give the norm, and any reason to skip."""

    def finish(self) -> None:
        """Evaluate the new weights and state, once the transaction has let go of the old."""


@dataclass(eq=False, repr=False)
class WholeUpdate(Opaque):
    """Applies the optimizer, after it has seen that every new value is finite.

    Note [Rehearsal]
    To be able to refuse an update, the old values must outlive the new ones' evaluation, which
    doubles their memory. Where that would raise the peak, the update is first evaluated a part at
    a time and thrown away, and then made for good, in the old values' place. An update that cannot
    fail is spared that.
    """

    _rule: Rule
    _replicas: Replicas
    _max_grad_norm: float | None
    _loss_scale: LossScale | None
    _is_evaluated: bool = False

    def attempt(self, seen: Seen, undo: Transaction) -> tuple[mx.array, Reason | None]:
        rule, scale = self._rule, self._loss_scale
        with self._replicas.updating(rule.optimizer, self._max_grad_norm) as report:
            norm = gradient_norm(seen.means.gradients, self._replicas.parted)
            norm = norm / scale.value if scale else norm
            reason = self._update_or_reason(seen, float(norm), undo)
            seen.means.gradients.clear()
            if rule.shards and not reason:
                self._evaluate()
            report.number = reason is not None
        reason = reason or (reasons.BAD_ELSEWHERE if report.total else None)
        if rule.shards and not reason:
            rule.shards.exchange()
        if scale and seen.total and scale.adapt(float(seen.means.loss), float(norm)):
            reason = reasons.OVERFLOW
        return norm, reason

    def finish(self) -> None:
        self._rule.note_done()
        self._evaluate()

    def _update_or_reason(self, seen: Seen, norm: float, undo: Transaction) -> Reason | None:
        if seen.total == 0:
            return reasons.NO_WEIGHT
        if not math.isfinite(norm):
            return reasons.not_finite("the gradient", seen.means.loss)
        limit, scale = self._max_grad_norm, self._loss_scale
        factor = limit / norm if limit is not None and norm > limit else 1.0
        factor /= scale.value if scale else 1.0
        is_scaled = limit is not None or bool(scale and scale.factor)
        self._rule.prepare(seen.means.gradients, undo)
        multiplier = mx.array(factor) if is_scaled else None
        return self._checked(partial(self._rule.run, seen.means.gradients, multiplier, undo))

    def _checked(self, run: Any) -> Reason | None:
        before, made = run()
        needs_check = self._rule.may_fail(made)
        sums = made.sums if needs_check else []
        self._is_evaluated = _has_room(made.size)
        if self._is_evaluated:
            eval_arrays(sums, self._rule.all_state())
        if not needs_check or (self._is_evaluated and _are_finite(sums)):
            return None
        before.restore()
        self._is_evaluated = False
        if not _are_finite(sums) and (fault := self._find_fault(run)):
            return fault
        run()
        return None

    def _find_fault(self, run: Any) -> Reason | None:
        """Look leaf by leaf. A sum may merely have overflowed, or a value been infinite before."""
        old = self._values()
        before = run()[0]
        new = self._values()
        before.restore()
        return reasons.bad_update(old, new)

    def _values(self) -> Weights:
        return {k: alias(x) for group in self._rule.arrays().values() for k, x in group.items()}

    def _evaluate(self) -> None:
        if self._is_evaluated:
            return
        # At once, MLX would hold the old and the new optimizer state whole.
        weights = trees.leaves(self._rule.model.trainable_parameters())
        for part in in_parts([x.size for x in weights]):
            eval_arrays([weights[i] for i in part])
        eval_arrays(self._rule.all_state())


def _has_room(size: int) -> bool:
    if (most := ceiling.get()) is not None:
        return mx.get_active_memory() + 3 * size <= most
    return size <= _ALWAYS_ROOM or mx.get_active_memory() + 2 * size <= mx.get_peak_memory()


def _are_finite(sums: list[mx.array]) -> bool:
    for total in sums:  # One at a time, so that each part's new values are freed before the next.
        eval_arrays(total)
    return all(math.isfinite(float(total)) for total in sums)
