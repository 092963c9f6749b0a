"""Joining regions that another's loop calls, so that only the first one's input is kept.

Note [Segments]
Each region but the last is connected by itself, so its result is an ordinary array, whatever the
caller does with it. The last one's result comes from one node for all the regions, which recomputes
what they handed each other. If nothing else used the earlier results, no gradient reaches their own
nodes, and nothing keeps them.
"""

from typing import Any

import mlx.core as mx

from .._mlx.handles import node_id
from .region import Region, repoint
from .rules import Call, connect


class Segment:
    """The regions of one segment so far."""

    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._handed_on: dict[int, tuple[mx.array, mx.array]] = {}

    def record(self, region: Region, is_last: bool) -> Any:
        """Make the region's call, and give its result."""
        result, handles = region.run()
        call = region.as_call()
        inputs = [self._handed_on.get(node_id(x), (x, x))[1] for x in call.inputs]
        self._calls.append(call._replace(inputs=inputs))
        if is_last:
            connected = connect(self._calls, keep_between=False)
            connected = connected[len(connected) - len(call.outputs) :]
        else:
            connected = connect([call])
        pairs = list(zip(connected, call.outputs, strict=True))
        self._handed_on |= {node_id(pair[0]): pair for pair in pairs}
        repoint(handles, {node_id(cut): own for own, cut in pairs})
        return result
