"""Taking the snapshot of one call again and again, at a part of the cost."""

import sys
from collections.abc import Hashable
from itertools import chain, compress
from operator import is_
from typing import Any

import mlx.core as mx

from .._mlx.handles import random_key
from .boundary import Opaque, marked_ids
from .entries import Entry
from .fingerprint import structure_of
from .snapshot import Snapshot, snapshot_of_call


class Tracker(Opaque):
    """Follows some roots. It walks again only when something other than an array has changed."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._outline: _Outline | None = None

    def snapshot(self) -> tuple[Snapshot, Hashable]:
        """Give the present state, and the summary of its structure."""
        snapshot = self._outline.filled() if self._outline else None
        if snapshot is None:
            self._outline = None  # It may hold what the user has dropped.
            snapshot = snapshot_of_call(*self._roots)
            self._outline = _Outline(snapshot)
        assert self._outline is not None
        return snapshot, self._outline.structure


class _Outline:
    """A snapshot with gaps for the arrays that can be replaced, so that it pins no old weight."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.structure = structure_of(snapshot)
        self._unrepeatable, self._met = snapshot.unrepeatable, snapshot.met
        self._entries = [entry.holding([]) for entry in snapshot.entries]
        self._setting, held = self._read(snapshot.entries)
        self._is_array = [isinstance(x, mx.array) for x in held]
        self._is_other = [not is_array for is_array in self._is_array]
        self._others = list(compress(held, self._is_other))
        replaceable = list(compress(held, self._is_array))
        in_parts = {id(part) for entry in snapshot.entries for part in entry.parts}
        only_replaceable = set(map(id, replaceable)) - in_parts
        self._lasting = [x for x in snapshot.arrays[1:] if id(x) not in only_replaceable]
        places = [snapshot.arrays[0], *self._lasting, *replaceable]
        self._position_at = [snapshot.positions[id(x)] for x in places]
        a_place = {position: at for at, position in enumerate(self._position_at)}
        self._place_of = [a_place[position] for position in range(len(snapshot.arrays))]

    def filled(self) -> Snapshot | None:
        """Give the snapshot with the present arrays; None if more than they have changed."""
        entries = [entry.holding(entry.read()) for entry in self._entries]
        setting, held = self._read(entries)
        if setting != self._setting:
            return None
        places = [random_key(), *self._lasting, *compress(held, self._is_array)]
        arrays = [places[at] for at in self._place_of]
        is_alike = (
            all(map(is_, compress(held, self._is_other), self._others))
            and all(isinstance(x, mx.array) for x in arrays)
            and len(set(map(id, arrays))) == len(arrays)
            and all(map(is_, places, map(arrays.__getitem__, self._position_at)))
        )
        return Snapshot(entries, arrays, self._unrepeatable, self._met) if is_alike else None

    @staticmethod
    def _read(entries: list[Entry]) -> tuple[list[Any], list[Any]]:
        """Give what is compared by value, and what is compared by identity."""
        contents = [entry.contents for entry in entries if not entry.handler.copied]
        setting = [
            len(sys.modules),
            marked_ids(),
            [type(entry.obj) for entry in entries],
            list(map(len, contents)),
            [e.contents for e in entries if e.handler.copied and not e.handler.generator],
        ]
        return setting, list(chain.from_iterable(contents))
