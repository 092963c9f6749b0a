"""What a call did to a snapshot's state, in a form that can be done again to a like state."""

from collections.abc import Callable
from operator import is_
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from .. import trees
from .._mlx.handles import alias, overwrite, random_key, set_random_key
from .entries import Entry
from .handlers import CACHE
from .snapshot import Snapshot
from .walk import Walk

_Maker = Callable[[list[Any]], Any]
"""Makes one object from the objects so far."""


class Effects:
    """The result and the writes of a call that began at ``before``.

    Objects are named by position: those of the snapshot, then those that the call made. The
    output arrays are counted from the end.

    Attributes:
        repeatable: False if the call made an object that cannot be made again, drew from one
            of Python's random generators, or filled a cache. Such effects may be applied only once.
    """

    def __init__(self, before: Snapshot, result: Any, outputs: list[mx.array]) -> None:
        """Read the effects, and add the arrays that they need to ``outputs``."""
        self._writes: list[tuple[int, list[int]]] = []
        self._items: list[tuple[int, Any, int]] = []
        reader = _Reader(before, outputs)
        self._key = reader.output(random_key())
        self._moves = [(i, reader.output(before.arrays[i])) for i in before.moved()]
        for entry, contents in before.changes():
            if entry.handler.generator:
                reader.repeatable = False
            elif entry.handler is CACHE:  # Its new results stay, and get their real arrays.
                reader.keep(CACHE.parts(entry.obj))
                reader.repeatable = False
            else:
                position = before.positions[id(entry.obj)]
                if (items := _replaced_items(entry, contents)) is not None:
                    self._items += [(position, key, reader.place(x)) for key, x in items]
                else:
                    held = [reader.place(x) for x in contents]
                    self._writes.append((position - len(before.arrays), held))
        self._result = reader.place(result)
        self._makers, self._kept = reader.makers, reader.kept
        self.repeatable = reader.repeatable

    def apply(self, state: Snapshot, outputs: list[mx.array]) -> Any:
        """Make the writes to ``state``, with these values for the arrays, and give the result."""
        for array, output in self._kept:
            overwrite(array, outputs[output])
        objects: list[Any] = [*state.objects, *self._makers, *reversed(outputs)]
        for position, maker in enumerate(self._makers, len(state.objects)):
            objects[position] = maker(objects)
        for position, key, value in self._items:
            dict.__setitem__(objects[position], key, objects[value])
        for position, contents in self._writes:
            state.places[position].write([objects[i] for i in contents])
        for position, output in self._moves:
            overwrite(state.arrays[position], outputs[output])
        set_random_key(outputs[self._key])
        return objects[self._result]


def _replaced_items(entry: Entry, contents: list[Any]) -> list[tuple[str, Any]] | None:
    """Give the new items of a dict or module, if it has the same names as before."""
    old, half = entry.contents, len(contents) // 2
    is_plain = type(entry.obj) is dict or issubclass(type(entry.obj), nn.Module)
    if not is_plain or len(old) != len(contents) or not all(map(is_, old[:half], contents)):
        return None
    triples = zip(contents[:half], old[half:], contents[half:], strict=True)
    items = [(key, now) for key, before, now in triples if now is not before]
    return items if all(type(key) is str for key, _ in items) else None


class _Reader:
    """Gives each object that a call left behind a position, and a maker if it is new."""

    def __init__(self, before: Snapshot, outputs: list[mx.array]) -> None:
        self.makers: list[_Maker] = []
        self.kept: list[tuple[mx.array, int]] = []
        self.repeatable = True
        self._before, self._outputs = before, outputs
        self._positions = dict(before.positions)
        self._known = {id(entry.obj) for entry in before.entries}
        self._seen: list[Any] = []

    def output(self, array: mx.array) -> int:
        self._outputs.append(alias(array))
        return len(self._outputs) - 1

    def place(self, obj: Any) -> int:
        if id(obj) not in self._positions:
            self._seen.append(obj)
            if isinstance(obj, mx.array):
                self._positions[id(obj)] = -1 - self.output(obj)
            else:
                self.makers.append(self._maker(obj))
                self._positions[id(obj)] = len(self._before.objects) + len(self.makers) - 1
        return self._positions[id(obj)]

    def _maker(self, obj: Any) -> _Maker:
        if type(obj) in (dict, list) or isinstance(obj, tuple):
            held = [self.place(child) for _, child in trees.children(obj)]
            outline = trees.with_children(obj, [None] * len(held))
            return lambda objects: trees.with_children(outline, [objects[i] for i in held])
        if type(obj) is set:
            held = [self.place(member) for member in obj]
            return lambda objects: {objects[i] for i in held}
        self.keep([obj])
        return lambda _: obj

    def keep(self, holders: list[Any]) -> None:
        """Keep ``holders`` themselves, and have the new arrays in them get real values."""
        inside = Walk(holders, self._known)
        if inside.entries:
            self.repeatable = False
        self.kept += [(array, self.output(array)) for array in inside.arrays]
