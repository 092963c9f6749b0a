"""Letting the shapes in a compiled call depend on a count that it takes of its inputs.

Note [Guards]
A graph's shapes cannot depend on values. So the trace stops where it asks for a count, and what
computes that becomes a small graph of its own. Each call runs that first, and a bound on the count
then chooses the real graph. The bound depends on the call's inputs alone, and not on earlier calls,
so a resumed run has the same bits.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

import mlx.core as mx

from .._mlx.tracing import has_small_graph
from ..engine.region import innermost

_MOST_HALVINGS = 4

bounds: ContextVar[Iterator[int] | None] = ContextVar("bounds", default=None)
"""What the running trace is told, in the order in which it asks."""


class Count(NamedTuple):
    """The true entries of a mask, and all its entries."""

    value: mx.array
    size: int

    def bound(self) -> int:
        """Evaluate the count, and give one of a few bounds on it."""
        try:
            return halved_bound(int(self.value), self.size)
        except (ValueError, RuntimeError):  # It is within a transform of the user's own.
            return self.size


def halved_bound(count: int, size: int, most_halvings: int = _MOST_HALVINGS) -> int:
    """Bound a part of ``size`` by that, or a half of it, a quarter, and so on. Each is a trace."""
    halved = (size >> halvings for halvings in range(most_halvings + 1))
    return min(bound for bound in halved if bound >= count)


class NeedsBound(BaseException):
    """Ends a trace that asks for more than it was told. Its argument is the :class:`Count`."""


def bound_on(count: Count) -> int:
    """Bound a count that is being traced."""
    told = bounds.get()
    # A replay would ask again, and a large graph would be computed twice.
    if told is None or innermost.get() is not None or not has_small_graph(count.value):
        return count.size
    for bound in told:
        return bound
    raise NeedsBound(count)
