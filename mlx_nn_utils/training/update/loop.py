"""Evaluating an update: one loop over groups of weights, each of which is kept or left out.

Note [Updating in the backward pass]
The chain is run once, on gradients that may not be evaluated yet. The groups are then evaluated in
the order of the backward pass, which thereby advances only as far as each needs. The graph holds
the old weights for as long as a gradient reads them, so the result is the same for any groups.
Until its turn, a group can be given its old values back.

Note [Dry run]
To be able to refuse an update, the old values must outlive the new ones' evaluation, which doubles
their memory. Where that would raise the peak, the update is first evaluated a part at a time and
thrown away, and then made for good, in the old values' place. One that cannot fail is spared that.
"""

import math
from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

import mlx.core as mx

from ..._mlx.limits import ceiling, memory_limit
from ..._mlx.order import paced
from ...advice import Advice
from ...modules.ties import Weights
from ...norms import SquaredNorm, columns, entries_to_widen, in_fine_parts, in_parts
from ...offloading.files import require_unchanged_files, watched
from ...precision import eval_arrays, is_float
from ...state.boundary import Opaque
from ...state.snapshot import Snapshot
from ..gradients.source import BatchResult
from ..transaction import Transaction
from .chain import Chain, Milestones
from .ranks import Agreement
from .skips import NO_WEIGHT, Skip, bad_update, not_finite, require_progress
from .state import SHARED, ParamState, arrays_in

_ALWAYS_ROOM = 32 * 2**20
"""Old and new values of up to this many bytes are simply held side by side."""


class UpdateLoop(Opaque):
    """Takes a batch's gradients through a chain."""

    def __init__(self, chain: Chain, ranks: Agreement | None, advice: Advice) -> None:
        self._chain, self._ranks, self._advice = chain, ranks, advice
        self._skips, self._has_trained = 0, False

    def __call__(self, result: BatchResult, undo: Transaction) -> tuple[mx.array, bool] | None:
        """Give the norm, and whether nothing was updated; or None to have the batch run again."""
        squares, norm = self._measure(result)
        overflows = norm is not None and not math.isfinite(float(norm))
        if overflows and math.isfinite(float(result.loss)) and self._retry():
            return None
        return self._update(result, squares, norm, undo)

    def _retry(self) -> bool:
        return any(stage.retry() for stage in self._chain.active)

    def _measure(self, result: BatchResult) -> tuple[SquaredNorm, mx.array | None]:
        """Take the norm, if that can be done before any weight is updated."""
        first, has_norm_pass = result.passes[0], len(result.passes) > 1
        squares = SquaredNorm({name: g.size for name, g in first.means.items()})
        if not has_norm_pass and len(result.groups) > 1:
            return squares, None
        for group in result.groups:
            squares.add(first.take(group) if has_norm_pass else first.means)
        return squares, self._norm(squares)

    def _update(
        self, result: BatchResult, squares: SquaredNorm, norm: mx.array | None, undo: Transaction
    ) -> tuple[mx.array, bool]:
        """Update and commit, or else skip. Give the norm, and whether nothing was updated."""
        skip, is_updated = None if result.weight else NO_WEIGHT, False
        if not skip and not math.isfinite(float(result.loss if norm is None else norm)):
            skip = not_finite("the loss" if norm is None else "the gradient", result.loss)
        if not skip:
            update = _Update(self._chain, self._ranks, result, undo)
            build = partial(update.build, math.nan if norm is None else float(norm))
            if self._ranks:
                self._ranks.build(build)
            else:
                build()
            skip, is_updated = update.settle(squares if norm is None else None)
            norm = self._norm(squares) if norm is None else norm
        if norm is None:
            norm = mx.array(math.nan if result.weight else 0.0)
        for stage in self._chain.active if result.weight else ():
            stage.end(float(norm), is_updated)
        (undo.commit if is_updated else undo.skip)()
        self._skips, self._has_trained = (
            self._skips + 1 if skip else 0,
            self._has_trained or is_updated,
        )
        if skip:
            require_progress(skip, self._skips, self._has_trained, is_partial=is_updated)
        if skip and is_updated:
            text = f"Some weights were left out of one update, and keep their values: {skip.text}"
            self._advice.warn_once("partial update", text)
        return norm, not is_updated

    def _norm(self, squares: SquaredNorm) -> mx.array:
        """Evaluate the norm of all gradients in float32, with the same bits on every rank."""
        total = self._ranks.total(squares) if self._ranks else squares.of(squares.sizes)
        norm = mx.sqrt(total) / self._chain.scale[0] if self._chain.scale else mx.sqrt(total)
        mx.eval(norm)
        return norm


class _Update:
    """One update, from its building until its last group is evaluated."""

    def __init__(
        self, chain: Chain, ranks: Agreement | None, result: BatchResult, undo: Transaction
    ) -> None:
        self._chain, self._ranks, self._undo = chain, ranks, undo
        self._gradients, self._loss = result.passes[-1], result.loss
        self._groups, self._is_whole = deque(result.groups), len(result.groups) == 1
        self._old: dict[str, dict[str, Any]] = {}
        self._new: dict[str, ParamState] = {}
        self._dry_run: Skip | None = None
        self._milestones: Milestones = {}

    def build(self, norm: float) -> Snapshot:
        """Put the unevaluated new values in place, and note the old ones if they may be needed."""
        chain = self._chain
        chain.prepare(self._gradients.means, norm, self._undo)
        if not self._is_whole:
            self._old = self._values()
        with nullcontext() if self._is_whole else paced():
            before, built = chain.build(self._gradients.means, self._undo)
        self._sizes, self._must_check = built.sizes | {SHARED: 0}, chain.may_fail(built)
        self._milestones, self._keeps_old = built.milestones, chain.is_sharded
        self._keeps_old |= self._must_check and (not self._is_whole or _has_room(built.nbytes))
        if self._must_check or not self._is_whole:
            self._new = chain.states()
        if self._must_check and self._is_whole:
            with before.rewound(before.values):
                self._old = self._values()
        if self._must_check and not self._keeps_old:  # See Note [Dry run].
            new = {n: arrays_in(self._new[n].values_now()) for n in [*self._groups[0], SHARED]}
            before.restore(generators=True)
            self._dry_run, self._must_check = self._bad_update(new), False
            self._milestones.clear()
            self._milestones = chain.build(self._gradients.means, self._undo)[1].milestones
            self._new = chain.states()
        return before

    def settle(self, squares: SquaredNorm | None) -> tuple[Skip | None, bool]:
        """Take the groups in turn. Give the gravest reason for a skip, and whether any was kept."""
        count, skips = len(self._groups), list[Skip]()
        try:
            while self._groups:
                skips += filter(None, [self._settle_next(squares)])
        finally:
            if self._undo.is_committed:
                self._close(has_skips=bool(skips))
        return max(skips, key=lambda skip: skip.is_fault, default=None), len(skips) < count

    def _settle_next(self, squares: SquaredNorm | None) -> Skip | None:
        """Keep the next group's update, or else leave it out and say why."""
        group, skip = self._groups[0], self._dry_run
        if squares is None:
            self._gradients.take(group)
        else:
            squares.add(self._gradients.take(group))
            if not math.isfinite(float(squares.of(group))):
                skip = not_finite("a gradient", self._loss)
        judge = partial(self._judge, group, skip)
        if skip := self._ranks.verdict(judge, self._loss) if self._ranks else judge():
            self._restore([] if self._is_whole else group)
            self._groups.popleft()
            return skip
        for stage in self._chain.active:
            stage.publish(group)
        self._groups.popleft()
        self._undo.commit()
        for name in group:  # So that MLX can write the new values in their place.
            self._old.pop(name, None)
        if not self._keeps_old:
            self._evaluate(group)
        return None

    def _values(self) -> dict[str, dict[str, Any]]:
        return {name: own.values_now() for name, own in self._chain.states().items()}

    def _judge(self, group: list[str], skip: Skip | None) -> Skip | None:
        """Give this rank's reason to leave a group out, if ``skip`` is none."""
        if watched.get():
            require_unchanged_files()
        if skip or not self._keeps_old:
            return skip
        self._evaluate(group)
        names = [*group, *[SHARED] * self._is_whole] if self._must_check else []
        return self._bad_update({name: self._new[name].arrays() for name in names})

    def _close(self, has_skips: bool) -> None:
        """After a commit, give the groups that an error has cut off their old values back."""
        self._restore([name for group in self._groups for name in group])
        for label, slot in self._new[SHARED].items() if has_skips else ():
            if is_float(slot.get()) and not _is_finite(slot.get()):
                slot.set(self._old[SHARED].get(label, slot.get()))
        self._chain.note_updated()
        if not self._is_whole and not self._groups:
            eval_arrays(self._chain.model.state, self._chain.state())

    def _restore(self, names: list[str]) -> None:
        for name in names:
            self._new[name].restore(self._old[name])
            self._milestones.pop(name, None)

    def _widen(self, names: list[str]) -> None:
        """Evaluate those that are updated in float32, a few entries at a time."""
        most = entries_to_widen(sum(self._sizes.values())) if ceiling.get() is None else 0
        waiting, entries = list[mx.array](), 0
        for name in filter(self._milestones.__contains__, names):
            own = self._milestones.pop(name)
            while len(own) > 1:  # See Note [Rows in place].
                mx.eval(own.pop(0))
                mx.synchronize()  # Rows that are still held for reading would have to be copied.
            waiting += own.pop()
            if (entries := entries + self._sizes[name]) >= most:
                with memory_limit(1) if entries >= 2 * most else nullcontext():
                    eval_arrays(waiting)
                waiting, entries = [], 0
        eval_arrays(waiting)

    def _evaluate(self, group: list[str]) -> None:
        """Evaluate in parts: at once, MLX would hold the old and the new state whole."""
        sizes, model = {name: self._sizes[name] for name in group}, self._chain.model
        parts = in_parts(group, self._sizes) if self._is_whole else in_fine_parts(sizes)
        lacks_slots = len(parts) > 1 and not self._new
        weights = arrays_in(model.trainable_parameters()) if lacks_slots else {}
        # Without a limit, the queue would allocate for much of a weight's update at once.
        with nullcontext() if self._is_whole else memory_limit(1):
            if self._milestones:
                self._widen(group)
            for part in parts[: -1 if self._is_whole else None]:
                eval_arrays([self._new[n].contents() if self._new else weights[n] for n in part])
        if self._is_whole:
            eval_arrays(model.state, self._chain.state())

    def _bad_update(self, new: dict[str, Weights]) -> Skip | None:
        """Name a value that has stopped being finite. This empties ``new``, to free each part."""
        for part in in_parts(new, self._sizes) if new else ():
            self._widen(part)
            arrays = {k: x for name in part for k, x in new.pop(name).items() if is_float(x)}
            sums = [mx.zeros(1), *map(columns, arrays.values())]
            if math.isfinite(float(mx.concatenate(sums).sum())):
                continue
            # The sum may merely have overflowed, or a value have been infinite before.
            old = {label: x for name in part for label, x in arrays_in(self._old[name]).items()}
            for label, x in arrays.items():
                if not _is_finite(x) and (label not in old or _is_finite(old[label])):
                    return bad_update(label, x.dtype == mx.float16)
        return None


def _is_finite(array: mx.array) -> bool:
    return bool(mx.isfinite(array).all())


def _has_room(size: int) -> bool:
    if (most := ceiling.get()) is not None:
        return mx.get_active_memory() + 3 * size <= most
    return size <= _ALWAYS_ROOM or mx.get_active_memory() + 2 * size <= mx.get_peak_memory()
