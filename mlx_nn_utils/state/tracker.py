"""Taking the snapshot of one call again and again, at a part of the cost."""

import sys
from collections.abc import Hashable
from functools import partial
from itertools import chain, compress, islice, repeat
from operator import is_
from typing import Any

import mlx.core as mx

from .._mlx.handles import random_key
from .boundary import MARKED, Opaque, marked_ids
from .entries import Entry
from .fingerprint import structure_of
from .snapshot import Snapshot, snapshot_of_call


class Tracker(Opaque):
    """Follows some roots. It walks again only when something other than an array has changed."""

    def __init__(self, *roots: Any) -> None:
        self._roots = roots
        self._outline: _Outline | None = None
        self._has_walked = False

    def snapshot(self) -> tuple[Snapshot, Hashable]:
        """Give the present state, and the summary of its structure."""
        if self._outline and (snapshot := self._outline.filled()):
            return snapshot, self._outline.structure
        self._outline = None  # It may hold what the user has dropped.
        snapshot = snapshot_of_call(*self._roots)
        self._outline, self._has_walked = _Outline(snapshot), True
        return snapshot, self._outline.structure

    def release(self) -> None:
        """After a call, let go of the containers that it has replaced, and so of their arrays."""
        if self._has_walked and self._outline and not self._outline.filled():
            self._outline = None
        self._has_walked = False


class _Outline:
    """A snapshot with gaps for the arrays that can be replaced, so that it pins no old weight."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.structure = structure_of(snapshot)
        self._unrepeatable, self._met = snapshot.unrepeatable, snapshot.met
        self._places = [entry.holding([]) for entry in snapshot.entries]
        self._objects = [entry.obj for entry in snapshot.entries]
        self._copied = {i: place for i, place in enumerate(self._places) if place.handler.copied}
        # All contents are read into one list: first those with live views, which is far quicker.
        views = [_whole_views(entry) for entry in snapshot.entries]
        viewed = [i for i, own in enumerate(views) if own]
        self._views = [view for own in views for view in own]
        self._read_singly = [
            i
            for i, entry in enumerate(snapshot.entries)
            if not views[i] and not entry.handler.copied
            if entry.handler.write or entry.contents
        ]
        self._lengths = {i: len(snapshot.entries[i].contents) for i in viewed + self._read_singly}
        self._marked = marked_ids()
        self._setting, held = self._read()
        self._is_array = [isinstance(x, mx.array) for x in held]
        self._is_other = [not is_array for is_array in self._is_array]
        self._others = list(compress(held, self._is_other))
        self._plan_arrays(snapshot, list(compress(held, self._is_array)))

    def _plan_arrays(self, snapshot: Snapshot, replaceable: list[mx.array]) -> None:
        """Note which of the places that hold an array give which of the snapshot's."""
        in_parts = {id(part) for entry in snapshot.entries for part in entry.parts}
        only_replaceable = set(map(id, replaceable)) - in_parts
        self._lasting = [x for x in snapshot.arrays[1:] if id(x) not in only_replaceable]
        found = [snapshot.arrays[0], *self._lasting, *replaceable]
        self._position_of_found = [snapshot.positions.get(id(x), 0) for x in found]
        finder = {position: i for i, position in reversed([*enumerate(self._position_of_found)])}
        self._found_at = [finder[position] for position in range(len(snapshot.arrays))]

    def filled(self) -> Snapshot | None:
        """Give the snapshot with the present arrays; None if more than they have changed."""
        setting, held = self._read()
        if setting != self._setting or self._marked != MARKED:
            return None
        found = [random_key(), *self._lasting, *compress(held, self._is_array)]
        arrays = list(map(found.__getitem__, self._found_at))
        is_alike = (
            all(map(is_, compress(held, self._is_other), self._others))
            and all(map(isinstance, arrays, repeat(mx.array)))
            and len(set(map(id, arrays))) == len(arrays)
            and all(map(is_, found, map(arrays.__getitem__, self._position_of_found)))
        )
        if not is_alike:
            return None
        copies = {i: place.read() for i, place in self._copied.items()}
        fill = partial(self._entries, held, copies)
        return Snapshot(self._places, arrays, self._unrepeatable, self._met, fill)

    def _read(self) -> tuple[list[Any], list[Any]]:
        """Give what is compared by value, and what is compared by identity."""
        contents = self._views + [self._places[i].read() for i in self._read_singly]
        setting = [
            len(sys.modules),
            list(map(type, self._objects)),
            list(map(len, contents)),
            [place.read() for place in self._copied.values() if not place.handler.generator],
        ]
        return setting, list(chain.from_iterable(contents))

    def _entries(self, held: list[Any], copies: dict[int, list[Any]]) -> list[Entry]:
        remaining = iter(held)
        contents = copies | {i: list(islice(remaining, n)) for i, n in self._lengths.items()}
        return [place.holding(contents.get(i, [])) for i, place in enumerate(self._places)]


def _whole_views(entry: Entry) -> tuple[Any, ...]:
    """Give the entry's live views if they show its contents and no more, in their order."""
    views = entry.live_views()
    in_order = entry.keys is None or entry.names is not None
    return views if in_order and sum(map(len, views)) == len(entry.contents) else ()
