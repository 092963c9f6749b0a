"""A hashable summary of a snapshot, equal for states in which code behaves alike."""

from collections.abc import Hashable
from typing import Any

from .boundary import marked_ids
from .snapshot import Snapshot
from .walk import ATOMS


class _Same:
    """Compares an unhashable object by identity, and keeps its id from being reused."""

    def __init__(self, obj: Any) -> None:
        self.obj = obj

    def __hash__(self) -> int:
        return id(self.obj)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.obj is self.obj


def fingerprint(snapshot: Snapshot) -> Hashable:
    """Summarise all but the values in arrays and the state of random generators.

    That is the types, the plain values, the arrays' shapes and dtypes, and what refers to what.
    """
    positions, marked = snapshot.positions, marked_ids()
    types: list[type] = []
    values: list[Hashable] = []
    for entry in snapshot.entries:
        held = entry.parts if entry.handler.generator else entry.parts + entry.contents
        types += map(type, held)
        values.append(len(held))
        values += [
            x if type(x) in ATOMS else positions.get(id(x)) or _unopened(x, marked) for x in held
        ]
    return tuple(types), tuple(values), tuple([(a.shape, a.dtype) for a in snapshot.values])


def _unopened(obj: Any, marked: set[int]) -> Hashable:
    if id(obj) in marked:
        return _Same(obj)
    try:
        hash(obj)
    except TypeError:
        return _Same(obj)
    return (obj,)
