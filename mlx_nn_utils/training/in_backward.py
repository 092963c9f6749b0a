"""The way of updating that takes each part's gradients as they come, and frees them.

Note [Updating in the backward pass]
The optimizer is called once, on gradients that are not yet evaluated. Then the new values are
evaluated a part at a time, in the order of the backward pass, which thereby advances only as far as
that part needs. The graph holds the old weights for as long as a gradient still reads them, so the
result is the ordinary step's. Until its turn, a part can be pointed back at its old values.
"""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import mlx.core as mx

from .._mlx.handles import alias, overwrite
from ..modules.ties import Weights
from ..precision import eval_arrays
from ..state.boundary import Opaque
from . import reasons
from .norm import in_parts, sum_of_squares
from .passes import Seen
from .reasons import Reason
from .replicas import Replicas
from .rule import Rule
from .transaction import Transaction


@dataclass
class _Part:
    """Some weights that are updated together."""

    gradients: Weights
    await_averages: Callable[[], None]
    old: Weights = field(default_factory=dict)
    new: Weights = field(default_factory=dict)

    def keep_old(self) -> None:
        for label, value in self.old.items():
            if label in self.new:
                overwrite(self.new[label], value.astype(self.new[label].dtype))


@dataclass(eq=False, repr=False)
class BackwardUpdate(Opaque):
    """Updates during the backward pass."""

    _rule: Rule
    _replicas: Replicas

    def attempt(self, seen: Seen, undo: Transaction) -> tuple[mx.array, Reason | None]:
        if seen.total == 0:
            return mx.array(0.0), reasons.NO_WEIGHT
        if not math.isfinite(float(seen.means.loss)):
            return mx.array(math.nan), reasons.not_finite("the loss", seen.means.loss)
        parts = deque(
            _Part(*self._replicas.average_later(gradients, seen.own))
            for gradients in self._take_parts(seen.means.gradients)
        )
        with self._replicas.updating(self._rule.optimizer, None):
            may_fail = self._build(parts, undo)
        squares, faults, count = mx.array(0.0), list[Reason](), len(parts)
        try:
            while parts:
                own, fault = self._evaluate(parts[0], may_fail, seen.means.loss, undo)
                squares += own
                faults += [fault] if fault else []
                parts.popleft()
        except BaseException:
            if undo.is_committed:
                for part in parts:
                    part.keep_old()
                self._rule.note_done()
            raise
        norm = mx.sqrt(squares)
        eval_arrays(norm)
        if 0 < len(faults) < count:
            text = f"Some weights were left out of an update: {faults[0].text}"
            self._rule.advice.warn_once("partial update", text)
        return norm, faults[0] if faults and len(faults) == count else None

    def finish(self) -> None:
        self._rule.note_done()
        eval_arrays(self._rule.all_state())

    def _take_parts(self, gradients: Weights) -> list[Weights]:
        """Empty ``gradients`` into parts, in their order. A layer's weights stay together."""
        layers: dict[str, list[str]] = {}
        for name in self._replicas.in_one_order(list(gradients)):
            layers.setdefault(name.rpartition(".")[0], []).append(name)
        units = list(layers.values())
        parts = in_parts([sum(gradients[name].size for name in unit) for unit in units])
        return [{name: gradients.pop(name) for i in part for name in units[i]} for part in parts]

    def _build(self, parts: deque[_Part], undo: Transaction) -> bool:
        gradients = {name: g for part in parts for name, g in part.gradients.items()}
        self._rule.prepare(gradients, undo)
        old = {n: {k: alias(x) for k, x in xs.items()} for n, xs in self._rule.arrays().items()}
        made = self._rule.run(dict(sorted(gradients.items())), None, undo)[1]
        new = self._rule.arrays()
        for part in parts:
            for name in part.gradients:
                part.old |= old[name]
                part.new |= new[name]
        return self._rule.may_fail(made)

    def _evaluate(
        self, part: _Part, may_fail: bool, loss: mx.array, undo: Transaction
    ) -> tuple[mx.array, Reason | None]:
        """Update one part or leave it. Give its gradients' squares, and any reason to leave it."""
        part.await_averages()
        eval_arrays(part.gradients)
        squares = sum_of_squares(list(part.gradients.values()))
        part.gradients.clear()
        fault = None if math.isfinite(float(squares)) else reasons.not_finite("a gradient", loss)
        if may_fail and not fault:
            eval_arrays(part.new)
            fault = reasons.bad_update(part.old, dict(part.new))
        if fault:
            part.keep_old()
        else:
            undo.commit()
            part.old.clear()  # So that MLX can write the new values in their place.
            eval_arrays(part.new)
        return squares, fault
