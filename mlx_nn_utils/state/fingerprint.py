"""Summaries of a snapshot, equal for states in which code behaves alike."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

from .boundary import marked_ids
from .snapshot import Snapshot
from .walk import ATOMS


class _Same:
    """Compares an object by identity, and keeps its id from being reused."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.obj is self.obj


def structure_of(snapshot: Snapshot) -> Hashable:
    """Summarise the types, the plain values and what refers to what, but no array or generator."""
    positions, marked = snapshot.positions, marked_ids()
    types: list[type] = []
    values: list[Hashable] = []
    for entry in snapshot.entries:
        held = entry.parts if entry.handler.generator else entry.parts + entry.contents
        types += [type(entry.obj), *map(type, held)]
        values.append(len(held))
        values += [
            x if type(x) in ATOMS else positions.get(id(x)) or _unopened(x, marked) for x in held
        ]
    return frozenset([(tuple(types), tuple(values))])  # A frozenset remembers its hash.


def shapes_of(snapshot: Snapshot) -> Hashable:
    """Summarise the arrays."""
    return tuple(map(attrgetter("shape", "dtype"), snapshot.values))


def _unopened(obj: Any, marked: set[int]) -> Hashable:
    if id(obj) in marked:
        return _Same(obj)
    try:
        hash(obj)
    except TypeError:
        return _Same(obj)
    return (obj,)
