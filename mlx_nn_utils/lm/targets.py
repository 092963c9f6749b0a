"""Telling how many positions of a batch are targets, so that only those are computed."""

import mlx.core as mx

from .._mlx.handles import is_tracing_error
from ..compiling.guards import Count, bound_on
from ..planning.measuring import is_measuring


def max_targets_of(mask: mx.array) -> int:
    """Give the number of true entries, or a bound on it while they are not known."""
    count = mask.sum()
    try:
        return int(count)
    except ValueError as error:
        if not is_tracing_error(error):
            raise
    return mask.size if is_measuring.get() else bound_on(Count(count, mask.size))


def positions_of(mask: mx.array, max_targets: int) -> mx.array | None:
    """Give flat positions among which are all of the mask's, or None if those would be all."""
    if max_targets >= mask.size:
        return None
    return mx.argsort((~mask).flatten().view(mx.uint8))[: max(max_targets, 1)]
