"""Giving each rank the optimizer's state for a share of the weights only."""

import json
from collections import Counter
from functools import partial

import mlx.core as mx
import mlx.nn as nn
from mlx.optimizers import Optimizer

from .. import trees
from ..distributed.agreement import from_rank, gather_text
from ..distributed.buckets import fill_buckets, reduce_buckets
from ..modules.ties import Trainable, Weights
from ..precision import eval_arrays
from ..state.boundary import Opaque
from .masters import Masters, is_half
from .optimizers import fresh_state, state_slots, weight_of

_BUCKET_BYTES = 2**24


def deal(sizes: dict[str, int], ranks: int, given: dict[str, int]) -> dict[str, int]:
    """Give each name a rank, beside those ``given``: the largest first, to the emptiest."""
    owners = dict(given)
    loads = [sum(sizes[name] for name in given if given[name] == rank) for rank in range(ranks)]
    for name in sorted(sizes.keys() - given.keys(), key=lambda name: (-sizes[name], name)):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners


class Shards(Opaque):
    """Knows which rank updates each weight.

    Note [Owners]
    A weight's owner is the rank that holds its state. No table has to outlive a step function or a
    load: the ranks tell each other what they hold, and deal out only what all or none of them do.

    Attributes:
        foreign: The names of the weights that other ranks update.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        tied: bool,
        masters: Masters | None,
        group: mx.distributed.Group,
    ) -> None:
        self._model, self._optimizer, self._tied = model, optimizer, tied
        self._masters, self._group = masters, group
        self._owners: dict[str, int] = {}
        self.foreign: frozenset[str] = frozenset()

    def find_owners(self) -> None:
        """Settle the owners. All ranks call it, whenever the weights or the state are new."""
        trainable = Trainable(self._model, self._tied)
        message = json.dumps(self._held(trainable))
        held = [json.loads(text) for text in gather_text(message, self._group)]
        sizes, given = self._needed(trainable), {}
        for name in set().union(*held):
            amounts = [each.get(name, 0) for each in held]
            sizes.setdefault(name, max(amounts))
            if len(set(amounts)) > 1:
                given[name] = amounts.index(max(amounts))
        self._owners = deal(sizes, self._group.size(), given)
        places = {name: name for name in self._owners} | trainable.names
        rank = self._group.rank()
        self.foreign = frozenset(p for p, name in places.items() if self._owners[name] != rank)

    def exchange(self) -> None:
        """Send the new weights from their owners to the other ranks, and wait for all of them."""
        trainable = Trainable(self._model, self._tied)
        kinds: dict[tuple[int, str], Weights] = {}
        for name, x in sorted(trainable.weights.items()):
            kinds.setdefault((self._owners[name], str(x.dtype)), {})[name] = x
        new: Weights = {}
        for (owner, _), named in kinds.items():
            arrays = list(named.values())
            buckets = fill_buckets(enumerate(x.nbytes for x in arrays), _BUCKET_BYTES)
            received = reduce_buckets(arrays, buckets, partial(from_rank, owner, group=self._group))
            eval_arrays(received)
            new.update(zip(named, received, strict=True))
        self._model.update(trainable.tree_of(new))

    def _held(self, trainable: Trainable) -> Counter[str]:
        held: Counter[str] = Counter()
        for name, slots in state_slots(self._optimizer, self._model).items():
            if name:
                held[trainable.names.get(name, name)] += sum(s.get().nbytes for s in slots.values())
        held.update({n: x.nbytes for n, x in self._masters.copies.items()} if self._masters else {})
        return held

    def _needed(self, trainable: Trainable) -> dict[str, int]:
        """Count the bytes of state that each trainable weight takes."""
        wide = {n for n, x in trainable.weights.items() if self._masters and is_half(x)}
        sizes = {n: 2 * x.nbytes if n in wide else 1 for n, x in trainable.weights.items()}
        places = dict(trees.named_leaves(self._model.parameters()))
        for path, x in fresh_state(self._optimizer, self._model).items():
            if (name := trainable.names.get(weight_of(path, places))) and isinstance(x, mx.array):
                sizes[name] += 4 * x.size if name in wide else x.nbytes
        return sizes
