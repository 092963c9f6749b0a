"""The sizes of chunks and slices that a planner may choose for a whole language model."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..modules.hooks import Level, set_hook
from .losses import NextTokenLoss
from .probing import blocks_of
from .slices import StreamHook
from .streaming import Unsliceable, verified_hooks

Chunking = tuple[int, int]
"""What the default sizes of the slices and of the chunks are divided by. 0 leaves blocks whole."""

STREAMED = ((1, 1), (2, 2), (4, 4))

_LEAST_ROWS = 16


class Chunker:
    """Applies chunkings to one model, and to its ``loss``."""

    def __init__(self, model: Any, loss: NextTokenLoss) -> None:
        self._model, self._default, self.loss = model, loss, loss
        self._sizes: set[int] = set()

    def __iter__(self) -> Iterator[Chunking]:
        """List them from the fastest on. Streaming is verified only once it is called for."""
        yield 0, 1
        yield from STREAMED if self._hooks else [(0, 4)]

    def apply(self, chunking: Chunking) -> None:
        """Set the sizes."""
        slices, chunks = chunking
        hooks = [_smaller(hook, slices) for hook in self._hooks] if slices else []
        for i, block in enumerate(blocks_of(self._model)):
            set_hook(block, Level.RECOMPUTE, hooks[i] if hooks else None)
        self._sizes = {hook.chunk_size for hook in hooks}
        self.loss = _smaller(self._default, chunks)

    def __str__(self) -> str:
        return format_chunking(self.loss.chunk_size if self.loss.cut.path else 0, self._sizes)

    @cached_property
    def _hooks(self) -> list[StreamHook]:
        with suppress(Unsliceable):
            return verified_hooks(self._model)
        return []


def format_chunking(chunk: int, slices: set[int]) -> str:
    """Say how the head and the blocks are cut."""
    sizes = " and ".join(map(str, sorted(slices)))
    blocks = f"streamed in slices of {sizes}" if sizes else "whole"
    return f"Head: {f'chunks of {chunk} tokens' if chunk else 'whole'}. Blocks: {blocks}."


def divided_size(size: int, divisor: int) -> int:
    """Make a chunk or a slice smaller, but not so small that it gains nothing."""
    return max(size // divisor, min(size, _LEAST_ROWS))


def _smaller(sized: Any, divisor: int) -> Any:
    return replace(sized, chunk_size=divided_size(sized.chunk_size, divisor))
