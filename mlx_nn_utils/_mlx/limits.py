"""Bounding how far a GPU's queue may run ahead of the memory that it frees.

Note [Late frees]
MLX allocates an operation's output when it queues the operation, and a GPU frees its inputs only
when the whole command buffer has run. Eleven buffers may be in flight, so a graph that needs little
can still take a lot. Evaluation waits for them whenever active memory is above the memory limit,
but Metal's default limit lies beyond what the Mac can hold without swapping.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mlx.core as mx

ceiling: ContextVar[int | None] = ContextVar("ceiling", default=None)
"""The active memory that the running step must stay below, if it has a budget."""


def lower_limit(limit: int) -> int:
    """Lower MLX's memory limit to ``limit`` bytes, unless it is lower. Give what it was."""
    before = mx.set_memory_limit(limit)  # The oldest MLX has no other way to read it.
    mx.set_memory_limit(min(before, limit))
    return before


@contextmanager
def memory_limit(limit: int) -> Iterator[int]:
    """Lower MLX's memory limit to ``limit`` bytes until the block ends, and give what holds."""
    before = lower_limit(limit)
    try:
        yield min(before, limit)
    finally:
        mx.set_memory_limit(before)


@contextmanager
def short_of_the_limit() -> Iterator[None]:
    """Lower the limit by half of the room that is left: MLX waits only once it is past it."""
    mx.set_memory_limit(limit := mx.set_memory_limit(1))
    with memory_limit((limit + mx.get_active_memory()) // 2):
        yield


@contextmanager
def exact_buffers() -> Iterator[None]:
    """Reuse no freed buffer until the block ends: an array counts at the size of its buffer."""
    before = mx.set_cache_limit(0)
    try:
        mx.clear_cache()
        yield
    finally:
        mx.set_cache_limit(before)


@contextmanager
def within_working_set() -> Iterator[None]:
    """Keep to the memory that the default device recommends, and wire it, until the block ends.

    Only Metal recommends a size. Elsewhere MLX's default limit is already below the memory.
    """
    size = int(mx.device_info().get("max_recommended_working_set_size", 0))
    if not size:
        yield
        return
    with memory_limit(size):
        before = mx.set_wired_limit(size)
        try:
            mx.set_wired_limit(before or size)
            yield
        finally:
            mx.set_wired_limit(before)


class BufferCache:
    """Keeps MLX's cache of freed buffers, which no peak counts, from growing with new shapes."""

    def __init__(self) -> None:
        self._shapes: list[Any] = []

    def note_shapes(self, inputs: list[Any]) -> None:
        """Clear the cache after work on new shapes. After the same shapes, it serves the next."""
        shapes = [getattr(x, "shape", None) for x in inputs]
        if shapes != self._shapes:
            mx.clear_cache()
        self._shapes = shapes
