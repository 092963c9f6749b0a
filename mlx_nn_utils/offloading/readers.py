"""How a step that evaluates block by block reads their weights: ahead, or once for many."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx

from ..precision import eval_arrays
from ..state.boundary import Opaque
from .weights import WeightOnDisk, read_each

Reads = dict[tuple[WeightOnDisk, int], mx.array]
"""Lazy reads, by their weight and by how many of it came before in a trace."""

reader: ContextVar[Callable[[list[WeightOnDisk]], list[mx.array]]] = ContextVar(
    "reader", default=read_each
)
"""Reads the weights of the block that is being called. Its region keeps this for the replay."""

_shared: ContextVar[tuple[Reads, Reads] | None] = ContextVar("shared", default=None)
"""The reads that traces share: those of their blocks, and those of the layers around them."""

note_for_layers: ContextVar[Callable[[mx.array], None] | None] = ContextVar("note", default=None)
"""Takes the milestones of the layers around the blocks, while these share their reads."""


class ReadAhead(NamedTuple):
    """A milestone that is only started, so that the disk works while the block before computes."""

    weights: list[mx.array]


class Reader(Opaque):
    """Makes the reads of one trace."""

    def __init__(self, is_shared: bool, note: Callable[[Any], None] | None, part: int = 0) -> None:
        shared = _shared.get() if is_shared else None
        self._shared, self._note = shared[part] if shared else None, note
        self._counts: Counter[WeightOnDisk] = Counter()

    def __call__(self, sources: list[WeightOnDisk]) -> list[mx.array]:
        self._counts.update(sources)
        known = {} if self._shared is None else self._shared
        keys = [(source, self._counts[source]) for source in sources]
        known.update((key, key[0].read()) for key in keys if key not in known)
        weights = [known[key] for key in keys]
        if self._note:
            self._note(ReadAhead(weights))
        return weights

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Serve the calls in the block."""
        token = reader.set(self)
        try:
            yield
        finally:
            reader.reset(token)


@contextmanager
def sharing_layers(note: Callable[[mx.array], None]) -> Iterator[None]:
    """Have the layers around the blocks share their reads too, since each holds a file open."""
    token = note_for_layers.set(note)
    try:
        with Reader(True, None, part=1).in_use():
            yield
    finally:
        note_for_layers.reset(token)


@contextmanager
def sharing_reads() -> Iterator[Reads]:
    """Let the traces in the block share their reads, if their plan does. Give those so far."""
    reads: tuple[Reads, Reads] = {}, {}
    token = _shared.set(reads)
    try:
        yield reads[0]
    finally:
        for part in reads:
            part.clear()
        _shared.reset(token)


def reach(milestone: mx.array | ReadAhead, also: Any = ()) -> None:
    """Evaluate a barrier, or start a read."""
    if isinstance(milestone, ReadAhead):
        mx.async_eval(milestone.weights)
        eval_arrays(also)
    else:
        eval_arrays(milestone, also)


def with_reads_ahead(milestones: list[Any]) -> list[Any]:
    """Move each read before the barrier of the block that comes before its own."""
    moved, last = list[Any](), 0
    for milestone in milestones:
        if isinstance(milestone, ReadAhead):
            moved.insert(last, milestone)
            last = len(moved)
        else:
            last = len(moved) if isinstance(milestone, mx.array) else last
            moved.append(milestone)
    return moved
