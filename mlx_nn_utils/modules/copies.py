"""Refusing weights that may be meant as one, or as two. See Note [Ties]."""

from collections import defaultdict
from itertools import combinations, product

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from ..precision import float64_safe
from .hooks import plain_class
from .slots import own_arrays, slots_for


def refuse_copied_modules(model: nn.Module, who: str) -> None:
    """Raise if two trainable modules share all their arrays, as after ``b.update(a.parameters())``.

    A single array that modules of several classes hold, as an embedding and a head, is a tie.
    """
    holders: dict[int, list[nn.Module]] = defaultdict(list)
    for module in {id(m): m for m in model.modules()}.values():
        for array, is_trainable in own_arrays(module):
            holders[id(array)] += [module] * is_trainable
    shared = {identity for identity, modules in holders.items() if len(modules) > 1}
    alike = defaultdict(list)
    for path, module in sorted(model.named_modules(), key=lambda pair: pair[0]) if shared else ():
        held = frozenset((name, id(x)) for name, x in trees.named_leaves(module.parameters()))
        arrays = {identity for _, identity in held}
        is_tie = len(held) == 1 and len(set(map(plain_class, holders[min(arrays)]))) > 1
        if arrays & shared and not is_tie:
            alike[held].append((path, _trainable_places(module)))
    for (one, places), (other, others) in (p for m in alike.values() for p in combinations(m, 2)):
        if any(places[name] != others[name] for name in places.keys() & others.keys()):
            raise ValueError(
                f"{who} The modules {one} and {other} hold the very same arrays, as after "
                "b.update(a.parameters()), and both are trainable. Freeze one that is a teacher or "
                "a target. Else pass tied=False to train them apart, or tied=True to keep them one."
            )


def refuse_lost_ties(model: nn.Module, who: str) -> None:
    """Raise if a trainable head equals a trainable embedding, but is another array."""
    trained = [(p, m) for p, m in model.named_modules() if "weight" in m.trainable_parameters()]
    embeddings = [(path, m) for path, m in trained if isinstance(m, nn.Embedding)]
    heads = [(path, m) for path, m in trained if isinstance(m, nn.Linear)]
    for (one, embedding), (other, head) in product(embeddings, heads):
        if _were_one(embedding.weight, head.weight):
            raise ValueError(
                f"{who} {other}.weight equals {one}.weight, but is another array, as when a tied "
                "model is loaded or cast. To tie them again, assign one to the other, or make the "
                "step before you load or cast. To train them apart, pass tied=False."
            )


def _trainable_places(module: nn.Module) -> dict[str, tuple[int, object]]:
    tree = module.trainable_parameters()
    pairs = zip(trees.named_leaves(tree), slots_for(module, tree), strict=True)
    return {name: (id(slot.owner), slot.key) for (name, _), slot in pairs}


@float64_safe
def _were_one(one: mx.array, other: mx.array) -> bool:
    """Equal zeros, or the like, are only a way to initialize."""
    if one is other or (one.shape, one.dtype) != (other.shape, other.dtype):
        return False
    if not (mx.array_equal(one[0], other[0]) and mx.array_equal(one, other)):
        return False
    return bool(mx.any((one != one[0, 0]) & (one != 0) & (one != 1)))
