"""Recording regions one after another, and connecting them to the graph."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from .._mlx.handles import node_id
from .._mlx.nodes import Arrays
from .._mlx.order import memory_barrier
from .region import Region, repoint
from .rules import Call, connect


class Tape:
    """Runs regions, and connects them as one node when its ``with`` block ends.

    They are evaluated and recomputed one at a time. Inside the block, a result may only be passed
    to a later region. After it, results are ordinary arrays.

    Args:
        after: Arrays that the first region waits for.

    Attributes:
        calls: Each region so far, as a pure function.
    """

    def __init__(self, after: Sequence[mx.array] | None = None) -> None:
        self.calls: list[Call] = []
        self._outputs: Arrays = []
        self._previous = after
        # Kept here, since a region that held them would form a cycle with its own node.
        self._handles: dict[int, mx.array] = {}

    def record(self, region: Region) -> Any:
        """Make the region's call, and give its result."""
        wait_for = None if self._previous is None else memory_barrier(self._previous)
        result, handles = region.run(wait_for)
        self.calls.append(region.as_call())
        self._outputs += region.outputs
        self._previous = region.outputs
        self._handles.update(zip(map(id, handles), handles, strict=True))
        return result

    def __enter__(self) -> "Tape":
        return self

    def __exit__(self, *_: object) -> None:
        connected = zip(map(node_id, self._outputs), connect(self.calls), strict=True)
        repoint(self._handles.values(), dict(connected))
