"""A record of the state that a call reads, which can be wound back to."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import mlx.core as mx

from .._mlx.handles import alias, node_id, overwrite, random_key, set_random_key
from .boundary import Opaque
from .entries import Entry
from .scope import Scope
from .walk import Walk


class Snapshot(Opaque):
    """The state that calling ``roots`` may read, as it is now, and MLX's random key.

    Args:
        *roots: Functions and their arguments.
        search: :class:`Walk` takes in all the data that they hold instead.

    Attributes:
        entries: The objects other than arrays.
        arrays: The array handles. The first is MLX's random key.
        values: What each handle pointed at.
        objects: The handles, then the entries' objects.
        positions: The position in ``objects`` for each of their ids.
    """

    def __init__(self, *roots: Any, search: type[Walk] = Scope) -> None:
        found = search([random_key(), *roots])
        self.entries, self.arrays = found.entries, found.arrays
        self._unrepeatable = found.unrepeatable
        self.values = [alias(array) for array in self.arrays]
        self._mutable = [entry for entry in self.entries if entry.handler.write is not None]
        self.objects = [*self.arrays, *(entry.obj for entry in self.entries)]
        self.positions = dict(zip(map(id, self.objects), count()))

    def changes(self) -> list[tuple[Entry, list[Any]]]:
        """List the objects that have changed, each with its present contents."""
        return [(e, now) for e in self._mutable if not e.holds(now := e.read())]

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
        self._mutable = [
            e for e in self._mutable if not (e.handler.generator and e.holds(e.read()))
        ]

    def warn_of_unrepeatable(self) -> None:
        """Warn if the code reads something that will be different the next time."""
        for source in self._unrepeatable:
            warnings.warn(
                f"[mlx_nn_utils] A recomputed or compiled function calls {source}, whose result "
                "cannot be repeated. If the value matters, get it outside and pass it in. If it is "
                "only logged, call it from a function marked with mlx_nn_utils.opaque.",
                stacklevel=1,
            )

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
