"""The way of updating that takes all gradients at once, and changes all weights or none."""

import math
from functools import partial
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from .._mlx.handles import alias
from ..modules.ties import Trainable, Weights
from ..precision import eval_arrays, is_float
from ..state.boundary import Opaque
from ..state.snapshot import Snapshot, snapshot_of_call
from .advice import Advice
from .compiled import Compiled, Eager
from .norm import in_parts, sum_of_all
from .optimizers import add_missing_state, is_tame, optimizers_in, weight_of
from .transaction import Transaction

_ALWAYS_ROOM = 32 * 2**20
"""Old and new values of up to this many bytes are simply held side by side."""

_COMMIT_PARTS = 4


class Update(Protocol):
    """A step's way from the gradients to new weights."""

    def attempt(self, gradients: Weights, scale: float | None, undo: Transaction) -> str | None:
        """Update within the transaction ``undo``; or give the reason why the step must not."""

    def finish(self) -> None:
        """Evaluate the new weights and state, once the transaction has let go of the old."""

    def forget(self) -> None:
        """Expect nothing of the optimizer's state, which has been replaced."""


class WholeUpdate(Opaque):
    """Applies the optimizer, after it has seen that every new value is finite.

    Note [Rehearsal]
    To be able to refuse an update, the old values must outlive the new ones' evaluation, which
    doubles their memory. Where that would raise the peak, the update is first evaluated a part at
    a time and thrown away, and then made for good, in the old values' place. An update that cannot
    fail is spared that.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, tied: bool, compile: bool, advice: Advice
    ) -> None:
        self._model, self._optimizer = model, optimizer
        update = partial(_apply, model, optimizer, tied)
        self._call = (Compiled if compile else Eager)(update, advice)
        self._initialised: frozenset[str] = frozenset()
        self._attempted: frozenset[str] = frozenset()
        self._state_ids: list[int] = []
        self._is_evaluated = False

    def attempt(self, gradients: Weights, scale: float | None, undo: Transaction) -> str | None:
        self._attempted = frozenset(gradients)
        # An optimizer makes state by itself only once, not for weights that are unfrozen later.
        if not self._initialised >= self._attempted:
            undo.protect(snapshot_of_call(self._optimizer).restore)
            add_missing_state(self._optimizer, self._model)
        run = partial(self._run, gradients, None if scale is None else mx.array(scale), undo)
        before, made = run()
        needs_check = not (
            made.has_full_range and self._has_own_state() and is_tame(self._optimizer)
        )
        sums = made.sums if needs_check else []
        self._is_evaluated = _has_room(made.size)
        if self._is_evaluated:
            eval_arrays(sums, self._model.state, self._optimizer.state)
        if not needs_check or (self._is_evaluated and _are_finite(sums)):
            return None
        before.restore()
        self._is_evaluated = False
        if not _are_finite(sums) and (fault := self._find_fault(run)):
            return fault
        run()
        return None

    def _has_own_state(self) -> bool:
        """Tell whether the optimizer's state is what the last step left, and so is finite."""
        return self._state_ids == _state_ids(self._optimizer)

    def _run(self, gradients: Weights, scale: Any, undo: Transaction) -> tuple[Snapshot, "_Made"]:
        states: list[Snapshot] = []

        def protect(state: Snapshot) -> None:
            undo.protect(state.restore)
            states.append(state)

        made = self._call(gradients, scale, before=protect)
        return states[0], made

    def _find_fault(self, run: Any) -> str | None:
        """Look leaf by leaf. A sum may merely have overflowed, or a value been infinite before."""
        old = _merged(_updated_arrays(self._model, self._optimizer))
        before = run()[0]
        new = _merged(_updated_arrays(self._model, self._optimizer))
        before.restore()
        for name in list(new):
            if not _is_finite(new.pop(name)) and (name not in old or _is_finite(old[name])):
                return _explain(name, old.get(name))
        return None

    def finish(self) -> None:
        self._initialised, self._state_ids = self._attempted, _state_ids(self._optimizer)
        if self._is_evaluated:
            return
        # At once, MLX would hold the old and the new optimizer state whole.
        weights = trees.leaves(self._model.trainable_parameters())
        for part in range(1, _COMMIT_PARTS):
            eval_arrays(weights[: part * len(weights) // _COMMIT_PARTS])
        eval_arrays(self._model.state, self._optimizer.state)

    def forget(self) -> None:
        self._initialised, self._state_ids = frozenset(), []


class _Made(NamedTuple):
    """What is known of an update's new values before they are evaluated."""

    sums: list[mx.array]
    """They are finite if all the values are."""
    size: int
    has_full_range: bool
    """All are float32 or bfloat16."""


def _apply(
    model: nn.Module, optimizer: Optimizer, tied: bool, gradients: Weights, scale: mx.array | None
) -> _Made:
    trainable = Trainable(model, tied)
    scaled = {
        name: (g if scale is None else g * scale).astype(trainable.weights[name].dtype)
        for name, g in gradients.items()
    }
    optimizer.update(model, trainable.tree_of(scaled))
    model.update(trainable.tree_of(dict(trees.named_leaves(model.trainable_parameters()))))
    groups = [list(group.values()) for group in _updated_arrays(model, optimizer) if group]
    parts = in_parts([sum(x.size for x in group) for group in groups])
    arrays = [x for group in groups for x in group]
    return _Made(
        [sum_of_all([x for i in part for x in groups[i]], lambda x: x) for part in parts],
        sum(x.nbytes for x in arrays),
        all(x.dtype in (mx.float32, mx.bfloat16) for x in arrays),
    )


def _state_ids(optimizer: Optimizer) -> list[int]:
    return [id(each.state) for each in optimizers_in(optimizer) if len(optimizers_in(each)) == 1]


def _updated_arrays(model: nn.Module, optimizer: Optimizer) -> list[Weights]:
    """Group each weight with its optimizer state, which one evaluation makes together."""
    weights = trees.named_leaves(model.trainable_parameters())
    groups: dict[str, Weights] = {"": {}, **{name: {name: x} for name, x in weights}}
    for path, x in trees.named_leaves(optimizer.state):
        groups[weight_of(path, groups)][f"the optimizer's {path}"] = x
    return [{k: alias(x) for k, x in group.items() if is_float(x)} for group in groups.values()]


def _merged(groups: list[Weights]) -> Weights:
    return {name: x for group in groups for name, x in group.items()}


def _has_room(size: int) -> bool:
    return size <= _ALWAYS_ROOM or mx.get_active_memory() + 2 * size <= mx.get_peak_memory()


def _is_finite(array: mx.array) -> bool:
    return bool(mx.isfinite(array).all())


def _are_finite(sums: list[mx.array]) -> bool:
    for total in sums:  # One at a time, so that each part's new values are freed before the next.
        eval_arrays(total)
    return all(math.isfinite(float(total)) for total in sums)


def _explain(name: str, old: mx.array | None) -> str:
    cause = "Check the learning rate and the optimizer's other settings."
    if old is not None and old.dtype == mx.float16:
        cause = (
            "It is float16, in which a small eps such as 1e-8 is 0, and squares overflow. "
            "Train in bfloat16 or float32, or raise eps to 1e-4."
        )
    return f"the update would make {name} not finite, although the gradients are. {cause}"
