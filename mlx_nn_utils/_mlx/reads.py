"""Reading from files without making a GPU wait for them.

Note [Finished reads]
MLX queues a GPU operation while its input is still being read, and Metal kills a command buffer
that then waits for more than a few seconds. So all that leads up to a weight runs on a CPU stream,
and the thread that queues must do the waiting. It has no operation for that, but it does stop
whenever a CPU stream has a full queue. :func:`finished` fills one behind the read. That holds in
whichever evaluation reaches the weight, be it the user's own.
"""

import threading
from contextlib import AbstractContextManager
from typing import Any

import mlx.core as mx

from ..precision import float64_safe
from .nodes import Arrays
from .order import overflowing_barrier

_streams = threading.local()
"""A stream belongs to the thread that made it."""


def on_read_stream() -> AbstractContextManager[Any]:
    """Build the block's operations on a CPU stream that is kept for reads."""
    return _on_own_stream("read")


@float64_safe
def finished(reads: Arrays, is_late: bool = False) -> Arrays:
    """Give ``reads``, such that no use of one is queued before all have their values.

    They are read as early as the graph allows, or with ``is_late`` shortly before their first use.
    """
    if not reads:
        return []
    # On a shared stream, a barrier would also wait for the reads that others have started since.
    with _on_own_stream("late" if is_late else "early"):
        wait_for = overflowing_barrier(reads, is_late)
    # The first input chooses the stream, and a constant chooses the default.
    return list(mx.depends([mx.array(0.0), *reads], [wait_for])[1:])


def _on_own_stream(name: str) -> AbstractContextManager[Any]:
    if not hasattr(_streams, name):
        setattr(_streams, name, mx.new_stream(mx.Device(mx.cpu)))
    return mx.stream(getattr(_streams, name))
