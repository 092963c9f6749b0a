"""Having all ranks choose alike. Every rank must make the same calls."""

import mlx.core as mx

from ..distributed.agreement import gather


def most_of_ranks(number: int) -> int:
    """Give the greatest that any rank has passed."""
    world = mx.distributed.init()
    return number if world.size() == 1 else int(gather(mx.array([number], mx.int64), world).max())


def on_any_rank(holds: bool) -> bool:
    """Tell whether any rank has passed true."""
    return bool(most_of_ranks(int(holds)))
