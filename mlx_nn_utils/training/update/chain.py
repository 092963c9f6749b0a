"""The stages between gradients and new weights. They build the update, and evaluate nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Muon, Optimizer

from ... import trees
from ...modules.slots import Slot, slots_for
from ...modules.ties import Trainable, Weights
from ...optimizers import Adam8bit
from ...precision import is_float
from ...state.boundary import Opaque
from ...state.snapshot import Snapshot, snapshot_of_call
from ..transaction import Transaction
from . import state
from .state import SHARED, ParamState

Update = Callable[[Weights, Weights], Weights]
"""Gives the new weights for gradients and weights."""

Milestones = dict[str, list[list[mx.array]]]
"""For some weights, arrays to evaluate in turn. The last are the new weight and its state."""

_SMALL = 2**16
_LEAST_NORMAL_FLOAT16 = 2.0**-14


class Stage(Opaque):
    """One transformation of the update. A stage that is off is not in the chain.

    Attributes:
        dtypes: If there are any, it is on only while the model has a weight of one of them.
        needs_norm: Whether it must know the norm of all gradients before any weight is updated.
        needs_all_ranks: Whether the old values must stay until every rank has the new ones.
        temporaries: The float32 copies of a weight that it may hold while it updates that.
        scale: Holds what it wants the loss multiplied by, if anything.
        traced: All that ``update`` reads or writes that can change. A compiled update follows it.
    """

    dtypes: tuple[mx.Dtype, ...] = ()
    needs_norm = needs_all_ranks = False
    temporaries = 0
    traced: Any = None
    scale: list[mx.array] | None = None

    def begin(self, weights_are_new: bool) -> None:
        """Get ready for a batch. On ranks, anything but a step may have changed the weights."""

    def retry(self) -> bool:
        """Tell whether a batch whose gradients were not finite now has a better chance."""
        return False

    def init(self, weights: Weights, undo: Transaction) -> None:
        """Make the state that ``weights`` lack. The stages after this one have made theirs."""

    def prepare(self, norm: float, undo: Transaction) -> Any:
        """Get ready for an update. Whenever the result changes, ``init`` is called again."""

    def update(self, rest: Update, gradients: Weights, weights: Weights) -> Weights:
        """Give the new weights. ``rest`` is the update of the stages after this one."""
        return rest(gradients, weights)

    def row_bytes(self, sizes: dict[str, int]) -> int:
        """Reckon what it holds while it updates some rows of weights with so many entries."""
        return 0

    def take_milestones(self) -> Milestones:
        """Say how the last update is evaluated in the least memory, and keep nothing of it."""
        return {}

    def publish(self, names: list[str]) -> None:
        """Take the last step for these weights, whose new values are evaluated and finite."""

    def end(self, norm: float, is_updated: bool) -> None:
        """Learn from a step."""

    def slots(self) -> Iterator[tuple[str, str, Slot]]:
        """Give the weight, a label and the place of each thing that it keeps."""
        return iter(())

    def saved(self) -> dict[str, Any]:
        """Give its fields in a saved run."""
        return {}

    def load(self, fields: dict[str, Any], undo: Transaction) -> None:
        """Take its own out of the ``fields`` of a saved run."""


class Rescale(Stage):
    """A stage that multiplies all gradients by one number."""

    def rescaled(self, gradient: mx.array) -> mx.array:
        """Do that to a gradient, or to a part of one."""
        raise NotImplementedError

    def update(self, rest: Update, gradients: Weights, weights: Weights) -> Weights:
        return rest({name: self.rescaled(g) for name, g in gradients.items()}, weights)


class Clip(Rescale):
    """Scales the gradients down to a norm."""

    needs_norm = True

    def __init__(self, limit: float) -> None:
        self._limit, self.traced = limit, [mx.array(1.0)]

    def prepare(self, norm: float, undo: Transaction) -> None:
        self.traced[0] = mx.array(self._limit / norm if norm > self._limit else 1.0)

    def rescaled(self, gradient: mx.array) -> mx.array:
        return mx.multiply(gradient, self.traced[0])


class Optimize(Stage):
    """The last stage: the user's optimizer, which sees the whole tree of weights."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, tied: bool) -> None:
        self.model, self.traced = model, optimizer
        self.trainable = partial(Trainable, model, tied)
        self.temporaries = max(map(_temporaries, state.innermost_optimizers(optimizer)))

    def init(self, weights: Weights, undo: Transaction) -> None:
        # An optimizer makes state by itself only once, not for weights that are unfrozen later.
        undo.protect(snapshot_of_call(self.traced).restore)
        state.add_missing_state(self.traced, self.model, ())

    def update(self, rest: Update, gradients: Weights, weights: Weights) -> Weights:
        trainable = self.trainable()
        self.model.update(trainable.tree_of(weights))
        cast = {name: _like(weights[name], g) for name, g in gradients.items()}
        with state.filtering_by(self.traced, trainable.tree_of(trainable.weights)):
            self.traced.update(self.model, trainable.tree_of(cast))
        new = dict(trees.named_leaves(self.model.trainable_parameters()))
        return {name: new[name] for name in weights}

    def slots(self) -> Iterator[tuple[str, str, Slot]]:
        weights = state.arrays_in(self.model.parameters())
        for name, path, slot in state.state_slots(self.traced.state, weights):
            yield name, f"the optimizer's {path}", slot


def _like(weight: mx.array, gradient: mx.array) -> mx.array:
    """Round a gradient to its weight's dtype, but keep what the loss scale saved from underflow."""
    rounded = gradient.astype(weight.dtype)
    if weight.dtype != mx.float16:
        return rounded
    return mx.where(mx.abs(gradient) < _LEAST_NORMAL_FLOAT16, gradient, rounded)


def _temporaries(optimizer: Optimizer) -> int:
    return 7 if isinstance(optimizer, Muon) else 2 if isinstance(optimizer, Adam8bit) else 4


class Built(NamedTuple):
    """What is known of an update before it is evaluated."""

    sizes: dict[str, int]
    """The entries of each weight."""
    nbytes: int
    """The size of all its new values."""
    has_full_range: bool
    """Whether those that are not integers are all float32 or bfloat16."""
    milestones: Milestones
    reader: mx.array | None
    """Reads the large new values, so that compiling gives each a kernel of its own.

    MLX reuses the old values' memory only in a kernel with one result. This is never evaluated.
    """


class Chain(Opaque):
    """Runs the ``active`` ones of its ``stages`` in order. The weights keep their dtypes."""

    def __init__(self, last: Optimize, stages: list[Stage], compiler: Callable[..., Any]) -> None:
        self.model, self.optimizer, self.trainable = last.model, last.traced, last.trainable
        self.stages = self.active = stages
        self._call = compiler(partial(self._update, [self.model, *(s.traced for s in stages)]))
        self._initialised: Any = None
        self._own_state: list[int] = []
        self.scale = next((stage.scale for stage in stages if stage.scale is not None), [])
        self.is_sharded = any(stage.needs_all_ranks for stage in stages)

    @property
    def needs_norm(self) -> bool:
        """Whether a stage must know the norm before any weight is updated."""
        return any(stage.needs_norm for stage in self.active)

    def begin(self, weights: list[mx.array], weights_are_new: bool) -> None:
        """Get ready for a batch, with the stages that the dtypes of all ``weights`` call for."""
        dtypes = {x.dtype for x in weights}
        self.active = [s for s in self.stages if not s.dtypes or dtypes.intersection(s.dtypes)]
        self.scale.clear()
        for stage in self.active:
            stage.begin(weights_are_new)

    def prepare(self, names: Iterable[str], norm: float, undo: Transaction) -> None:
        """Get ready for an update of these weights, and make the state that new ones lack."""
        key = set(names), [stage.prepare(norm, undo) for stage in self.active]
        if key != self._initialised:
            undo.protect(partial(self._note, self._initialised, self._own_state))
            trainable = self.trainable()
            states = states_of(self.active, trainable.names)
            is_fresh = not any(own.nbytes for name, own in states.items() if name != SHARED)
            init(self.active, trainable.weights, undo)
            self._note(key, self._state_ids() if is_fresh else self._own_state)

    def build(self, gradients: Weights, undo: Transaction) -> tuple[Snapshot, Built]:
        """Put the unevaluated new values in place. The snapshot leads back."""
        states: list[Snapshot] = []

        def protect(before: Snapshot) -> None:
            undo.protect(before.restore)
            states.append(before)

        built = self._call(dict(sorted(gradients.items())), before=protect)
        return states[0], built._replace(reader=None)

    def may_fail(self, built: Built) -> bool:
        """Tell whether gradients of a finite norm could give a value that is not finite."""
        is_own = self._own_state == self._state_ids()
        return not (built.has_full_range and is_own and state.stays_finite(self.optimizer))

    def note_updated(self) -> None:
        """Take the optimizer's present state as the one that a step has made and checked."""
        self._own_state = self._state_ids()

    def forget(self) -> None:
        """Expect no weight to have state."""
        self._initialised = None

    def states(self) -> dict[str, ParamState]:
        """Give the places of each weight itself, and of all that the stages keep for it."""
        names = self.trainable().names
        slots = slots_for(self.model, self.model.trainable_parameters())
        return states_of(self.active, names, zip(names, slots, strict=True))

    def state(self) -> list[Any]:
        """Give all that the stages keep, quickly."""
        return [self.optimizer.state, [s.traced for s in self.stages if isinstance(s.traced, dict)]]

    def _note(self, initialised: Any, own_state: list[int]) -> None:
        self._initialised, self._own_state = initialised, own_state

    def _state_ids(self) -> list[int]:
        return [id(each.state) for each in state.innermost_optimizers(self.optimizer)]

    def _update(self, _: Any, gradients: Weights) -> Built:
        trainable = self.trainable()
        update: Any = None
        for stage in reversed(self.active):
            update = partial(stage.update, update)
        new = update(gradients, trainable.weights)
        milestones = {
            name: own
            for stage in self.active
            for name, own in stage.take_milestones().items()
            if own[-1][0] is new[name]  # Or else another rank updates it.
        }
        rounded = {name: new[name].astype(x.dtype) for name, x in trainable.weights.items()}
        self.model.update(trainable.tree_of(rounded))
        arrays = list(filter(is_float, trees.leaves([rounded, self.state()])))
        has_full_range = all(x.dtype in (mx.float32, mx.bfloat16) for x in arrays)
        sizes = {name: x.size for name, x in rounded.items()}
        reader = mx.depends([mx.zeros(1)], [x for x in arrays if x.size > _SMALL])[0]
        return Built(sizes, sum(x.nbytes for x in arrays), has_full_range, milestones, reader)


def init(stages: Sequence[Stage], weights: Weights, undo: Transaction) -> None:
    """Have ``stages`` make their state."""
    for stage in reversed(stages):
        stage.init(weights, undo)


def states_of(
    stages: Sequence[Stage], names: dict[str, str], weights: Iterable[tuple[str, Slot]] = ()
) -> dict[str, ParamState]:
    """Give what ``stages`` keep for each weight, after the places of ``weights`` themselves.

    ``names`` leads from each place of a tied weight to its one name.
    """
    found: dict[str, ParamState] = defaultdict(ParamState)
    own = [(place, place, slot) for place, slot in weights]
    for place, label, slot in [*own, *(each for stage in stages for each in stage.slots())]:
        found[names.get(place, place)][label] = slot
    return found


def state_bytes(stages: Sequence[Stage], trainable: Trainable) -> dict[str, int]:
    """Count what ``stages`` would keep for each weight, and change nothing."""
    with Transaction() as undo:
        init(stages, trainable.weights, undo)
        return {name: own.nbytes for name, own in states_of(stages, trainable.names).items()}
