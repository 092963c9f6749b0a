"""A record of everything that some objects can reach, which can be wound back to."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from operator import is_
from typing import Any

import mlx.core as mx

from .._mlx.handles import alias, node_id, overwrite, random_key, set_random_key
from .handlers import Opaque, TypeHandler, global_generators, handler_of

ATOMS = frozenset({type(None), bool, int, float, str})


@dataclass(slots=True)
class Entry:
    """An object and what it held when it was seen."""

    obj: Any
    handler: TypeHandler
    contents: list[Any]
    parts: list[Any]

    def holds(self, contents: list[Any]) -> bool:
        """Tell whether ``contents`` is what the object held."""
        if self.handler.copied:
            return contents == self.contents
        return len(contents) == len(self.contents) and all(map(is_, contents, self.contents))

    def write(self, contents: list[Any]) -> None:
        """Make the object hold ``contents``."""
        assert self.handler.write is not None
        self.handler.write(self.obj, contents)


def walk(roots: Iterable[Any], known: Iterable[int] = ()) -> tuple[list[Entry], list[mx.array]]:
    """Find the objects and the arrays that ``roots`` reach, breadth first, each once.

    Objects whose ids are ``known`` are passed over.
    """
    entries: list[Entry] = []
    arrays: list[mx.array] = []
    seen = set(known)
    queue = list(roots)
    for obj in queue:  # The hot loop of this library.
        if type(obj) in ATOMS or (identity := id(obj)) in seen:
            continue
        seen.add(identity)
        if issubclass(type(obj), mx.array):
            arrays.append(obj)
        elif (handler := handler_of(obj)) is not None:
            contents, parts = handler.read(obj), handler.parts(obj)
            entries.append(Entry(obj, handler, contents, parts))
            queue += parts
            if not handler.copied and (
                len(contents) < 64 or not ATOMS.issuperset(map(type, contents))
            ):
                queue += contents
    return entries, arrays


class Snapshot(Opaque):
    """The state that ``roots`` reach at this moment, and the random generators.

    Attributes:
        entries: The objects other than arrays.
        arrays: The array handles. The first is MLX's random key.
        values: What each handle pointed at.
        objects: The handles, then the entries' objects.
        positions: The position in ``objects`` for each of their ids.
    """

    def __init__(self, *roots: Any) -> None:
        self.entries, self.arrays = walk([random_key(), roots, *global_generators()])
        self.values = [alias(array) for array in self.arrays]
        self._mutable = [entry for entry in self.entries if entry.handler.write is not None]
        self.objects = [*self.arrays, *(entry.obj for entry in self.entries)]
        self.positions = dict(zip(map(id, self.objects), count()))

    def changes(self) -> list[tuple[Entry, list[Any]]]:
        """List the objects that have changed, each with its present contents."""
        return [(e, now) for e in self._mutable if not e.holds(now := e.handler.read(e.obj))]

    def moved(self) -> list[int]:
        """List the positions of the handles that have been written to in place."""
        pairs = enumerate(zip(self.arrays, self.values, strict=True))
        return [i for i, (array, value) in pairs if node_id(array) != node_id(value)]

    def new_arrays(self, result: Any) -> list[mx.array]:
        """List the handles that have appeared in ``result`` or in the recorded objects."""
        written = [contents for entry, contents in self.changes() if not entry.handler.copied]
        return walk([result, *written], self.positions)[1]

    def forget_idle_generators(self) -> None:
        """Stop following generators that have not been drawn from: other threads may own them."""
        self._mutable = [
            e
            for e in self._mutable
            if not e.handler.generator or not e.holds(e.handler.read(e.obj))
        ]

    def point(self, values: Sequence[mx.array]) -> None:
        """Point the recorded handles at ``values``."""
        for array, value in zip(self.arrays, values, strict=True):
            if node_id(array) != node_id(value):
                overwrite(array, value)

    def restore(self, generators: bool = False) -> None:
        """Put the objects and their arrays back; Python's random generators only if asked."""
        for entry, _ in self.changes():
            if generators or not entry.handler.generator:
                entry.write(entry.contents)
        self.point(self.values)

    @contextmanager
    def rewound(self, values: Sequence[mx.array]) -> Iterator[None]:
        """Go back to the recorded state, with ``values`` for its arrays; then return to now."""
        later = self.changes()
        later_values = [alias(array) for array in self.arrays]
        later_key = alias(random_key())
        try:
            for entry, _ in later:
                entry.write(entry.contents)
            self.point(values)
            set_random_key(values[0])
            yield
        finally:
            self.restore(generators=True)
            for entry, contents in later:
                entry.write(contents)
            self.point(later_values)
            set_random_key(later_key)
