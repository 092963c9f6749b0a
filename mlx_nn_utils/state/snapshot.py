"""A record of the state that a call reads, which can be wound back to."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain, count
from types import FunctionType, MethodType
from typing import Any

import mlx.core as mx

from .._mlx.handles import alias, aliases, node_id, overwrite, random_key, set_random_key
from .boundary import Opaque
from .entries import Entry
from .handlers import SlotMember
from .scope import Scope
from .walk import Walk

_CODE = (FunctionType, MethodType, type)


class Snapshot(Opaque):
    """Some objects and arrays, and what they held at one moment.

    Attributes:
        places: The objects other than arrays. Their ``contents`` may be empty.
        arrays: The array handles. The first is MLX's random key.
        values: What each handle pointed at.
        unrepeatable: The clocks and sources of entropy that the code may call.
        met: The trusted functions that the code may call.
    """

    def __init__(
        self,
        places: list[Entry],
        arrays: list[mx.array],
        unrepeatable: Sequence[str],
        met: Collection[Any],
        fill: Callable[[], list[Entry]] | None = None,
    ) -> None:
        self.places, self.arrays = places, arrays
        self.unrepeatable, self.met = unrepeatable, met
        self.values = aliases(arrays)
        self._fill = fill
        self._views: list[Any] = []
        self._first_glance: list[int] = []

    @classmethod
    def of(cls, found: Walk) -> "Snapshot":
        """Record what a walk has just found."""
        snapshot = cls(found.entries, found.arrays, found.unrepeatable, found.met)
        views = [(entry, entry.live_views()) for entry in snapshot._mutable]
        snapshot._unwatched = [entry for entry, own in views if not own]
        snapshot._views = [view for _, own in views for view in own]
        snapshot._first_glance = snapshot._glance()
        return snapshot

    @cached_property
    def entries(self) -> list[Entry]:
        """The places with their contents. Most steps never ask, so ``fill`` may put them off."""
        return self._fill() if self._fill else self.places

    @cached_property
    def _mutable(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.handler.write is not None]

    @cached_property
    def _unwatched(self) -> list[Entry]:
        return self._mutable

    @cached_property
    def objects(self) -> list[Any]:
        """The handles, then the entries' objects."""
        return [*self.arrays, *[entry.obj for entry in self.places]]

    @cached_property
    def positions(self) -> dict[int, int]:
        """The position in ``objects`` for each of their ids."""
        return dict(zip(map(id, self.objects), count()))

    def changes(self) -> list[tuple[Entry, list[Any]]]:
        """List the objects that have changed, each with its present contents."""
        suspects = self._unwatched if self._glance() == self._first_glance else self._mutable
        return [(e, now) for e in suspects if not e.holds(now := e.read())]

    def _glance(self) -> list[int]:
        """Sum up the plain containers, at a small part of the cost of reading each."""
        return [*map(len, self._views), *map(id, chain.from_iterable(self._views))]

    def moved(self) -> list[int]:
        """List the positions of the handles that have been written to in place."""
        pairs = enumerate(zip(self.arrays, self.values, strict=True))
        return [i for i, (array, value) in pairs if node_id(array) != node_id(value)]

    def new_arrays(self, result: Any) -> list[mx.array]:
        """List the handles that have appeared in ``result`` or in the recorded objects."""
        written = [contents for entry, contents in self.changes() if not entry.handler.copied]
        return Walk([result, *written], self.positions).arrays

    def forget_idle_generators(self) -> None:
        """Stop following generators that have not been drawn from: other threads may own them."""
        if idle := {e for e in self._unwatched if e.handler.generator and e.holds(e.read())}:
            self._mutable = [entry for entry in self._mutable if entry not in idle]
            self._unwatched = [entry for entry in self._unwatched if entry not in idle]

    def point(self, values: Sequence[mx.array]) -> None:
        """Point the recorded handles at ``values``."""
        for array, value in zip(self.arrays, values, strict=True):
            if node_id(array) != node_id(value):
                overwrite(array, value)

    def restore(self, generators: bool = False) -> None:
        """Put the objects, their arrays and MLX's key back; Python's generators only if asked."""
        for entry, _ in self.changes():
            if generators or not entry.handler.generator:
                entry.write(entry.contents)
        self.point(self.values)
        set_random_key(self.values[0])

    def restore_within(self, roots: list[Any]) -> None:
        """Put back only the data that ``roots`` held, and nothing that they reach through code."""
        held = self._held_by(roots)
        for entry, _ in self.changes():
            if id(entry.obj) in held and not entry.handler.generator:
                entry.write(entry.contents)
        for position in self.moved():
            if id(self.arrays[position]) in held:
                overwrite(self.arrays[position], self.values[position])

    def _held_by(self, roots: list[Any]) -> set[int]:
        entries = {id(e.obj): e for e in self.entries if not isinstance(e.obj, _CODE)}
        slots = [e.obj for e in self.entries if isinstance(e.obj, SlotMember)]
        held, queue = set(), list(roots)
        for obj in queue:
            if id(obj) not in held:
                held.add(id(obj))
                if entry := entries.get(id(obj)):
                    queue += [*entry.parts, *entry.contents, *(s for s in slots if s.owner is obj)]
        return held

    @contextmanager
    def rewound(self, values: Sequence[mx.array]) -> Iterator[None]:
        """Go back to the recorded state, with ``values`` for its arrays; then return to now."""
        later = self.changes()
        later_values = aliases(self.arrays)
        later_key = alias(random_key())
        try:
            for entry, _ in later:
                entry.write(entry.contents)
            self.point(values)
            set_random_key(values[0])
            yield
        finally:
            for entry, _ in self.changes():
                entry.write(entry.contents)
            for entry, contents in later:
                entry.write(contents)
            self.point(later_values)
            set_random_key(later_key)


def snapshot_of_call(*roots: Any) -> Snapshot:
    """Record what calling ``roots``, functions and their arguments, may read."""
    return Snapshot.of(Scope([random_key(), *roots]))


def snapshot_of_data(*roots: Any) -> Snapshot:
    """Record all the data that ``roots`` hold."""
    return Snapshot.of(Walk([random_key(), *roots]))
