"""Reckoning what a step needs beside its forward and backward pass."""

from ..distributed.replicas import Replicas
from ..norms import PARTS, in_parts
from ..planning.costs import Overhead
from .options import StepOptions
from .update.chain import Chain, state_bytes

_BUCKETS = 3 * 2**24
"""The averager's buckets that are alive at once."""

_SMALL_ARRAYS = 256
"""The bytes for each weight's scalars and keys, which exist as soon as a graph is built."""


def state_bytes_of(chain: Chain, replicas: Replicas) -> int:
    """Count the state that the rank with the largest shard will hold."""
    whole = [stage for stage in chain.stages if not stage.needs_all_ranks]
    sizes = state_bytes(whole, chain.trainable()).values()
    ranks = replicas.size if chain.is_sharded else 1
    return min(sum(sizes), sum(sizes) // ranks + max(sizes, default=0))


def overhead_of(chain: Chain, options: StepOptions, replicas: Replicas) -> Overhead:
    """Count the gradients, their sums and buckets, and the update's temporaries."""
    weights = chain.trainable().weights
    sizes = {name: x.size for name, x in weights.items()}
    gradients, wide = sum(x.nbytes for x in weights.values()), 4 * sum(sizes.values())
    part = 4 * max((sum(sizes[name] for name in p) for p in in_parts(sizes, sizes)), default=0)
    copies = (0 if options.compile else 2) + sum(stage.temporaries for stage in chain.active)
    rows, small = max(stage.row_bytes(sizes) for stage in chain.active), _SMALL_ARRAYS * len(sizes)
    update = max(part * copies, rows)
    traffic = min(2 * wide, _BUCKETS + update // 2) if replicas.are_several else 0
    if options.update_in_backward:
        largest = 4 * max(sizes.values(), default=0)  # Each large weight is updated by itself.
        beyond = wide // PARTS + min(traffic, update)  # A group may be so much more than a block.
        counts = options.micro_batches, 1 + chain.needs_norm
        return Overhead(small + beyond, 0, False, *counts, update=max(largest * copies, rows))
    if chain.is_sharded:  # The old values stay until all ranks have the new ones.
        update += state_bytes_of(chain, replicas) + gradients
    sums = wide if options.micro_batches > 1 else 0
    return Overhead(small + sums + traffic, small + sums + gradients + max(update, traffic), True)
