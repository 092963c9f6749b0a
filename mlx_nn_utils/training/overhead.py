"""Reckoning what a step needs beside its pass, from the sizes of the weights."""

from mlx.optimizers import Muon

from ..modules.ties import Trainable
from ..planning.costs import Overhead
from .arguments import Options
from .norm import largest_part
from .optimizers import fresh_state, optimizers_in
from .rule import Rule

_BUCKETS = 3 * 2**24
"""The averager's buckets that are alive at once."""

_UNEVENNESS = 1.2


def overhead_of(rule: Rule, options: Options, ranks: int) -> Overhead:
    """Count the gradients, their sums and buckets, and the update's temporaries."""
    weights = list(Trainable(rule.model, rule.tied).weights.values())
    gradients, wide = sum(x.nbytes for x in weights), sum(4 * x.size for x in weights)
    update = 4 * largest_part([x.size for x in weights]) * _update_copies(rule)
    traffic = min(2 * wide, _BUCKETS + update // 2) if ranks > 1 else 0
    if options.update_in_backward:
        return Overhead(update + min(traffic, update), 0, False)
    sums = wide if options.micro_batches > 1 else 0
    if rule.shards:  # The old values stay until all ranks have the new ones.
        state = fresh_state(rule.optimizer, rule.model).values()
        whole = sum(4 * getattr(x, "size", 0) for x in state) + wide * (1 + bool(rule.masters))
        update += int(_UNEVENNESS * whole / ranks)
    return Overhead(sums + traffic, sums + gradients + max(update, traffic), True)


def _update_copies(rule: Rule) -> int:
    """Count the float32 copies of one part that an update may hold."""
    has_products = any(isinstance(each, Muon) for each in optimizers_in(rule.optimizer))
    return (4 if rule.compile else 6) + 3 * has_products + bool(rule.masters)
