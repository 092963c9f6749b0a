"""Finding all the objects and arrays that some objects hold."""

from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

import mlx.core as mx

from .boundary import marked_ids
from .entries import Entry
from .handlers import DICT, FUNCTION, SlotMember, TypeHandler
from .layouts import Layout, layout_of

ATOMS = frozenset({type(None), bool, int, float, str, bytes})
FIXED = TypeHandler()
"""For objects that hold nothing that can change."""

_LONG = 64
"""From this length on, it pays to ask whether a container holds only plain values."""


class Walk:
    """Goes through data, breadth first, and into no class, global or Python module.

    Args:
        roots: Where to start.
        known: The ids of objects to pass over.

    Attributes:
        entries: The objects other than arrays, each once. Like states give them in one order.
        arrays: The array handles, each once.
        unrepeatable: The names of the clocks and sources of entropy that were met.
        met: The trusted functions that were met: the code of each, or a builtin itself.
    """

    def __init__(self, roots: Iterable[Any], known: Iterable[int] = ()) -> None:
        self.arrays: list[mx.array] = []
        self.unrepeatable: list[str] = []
        self.met: list[Any] = []
        self._marked = marked_ids()
        self._entries: dict[int, Entry] = {}
        self._queue = list(roots)
        self._run({*known, *self._marked})
        self.entries = list(self._entries.values())

    def _run(self, seen: set[int]) -> None:
        for obj in self._queue:  # The hot loop of this library.
            if (cls := type(obj)) in ATOMS or (identity := id(obj)) in seen:
                continue
            seen.add(identity)
            if cls is dict:
                self._add_whole(obj, DICT, [])
            elif issubclass(cls, mx.array):
                self.arrays.append(obj)
            elif cls is FunctionType:
                self._visit_function(obj)
            elif cls is MethodType:
                self._visit_method(obj)
            elif issubclass(cls, (type, ModuleType)):
                self._visit_namespace(obj)
            elif (layout := self._layout(obj)) is not None:
                self._visit_object(obj, layout)

    def _layout(self, obj: Any) -> Layout | None:
        layout = layout_of(obj)
        classes = layout and layout.followed_classes
        return None if classes and not self._marked.isdisjoint(map(id, classes)) else layout

    def _add_whole(self, obj: Any, handler: TypeHandler, parts: list[Any]) -> Entry:
        """Record all that ``obj`` holds, in place of any part that is recorded already."""
        contents = handler.read(obj)
        entry = self._entries[id(obj)] = Entry(obj, handler, parts, contents)
        self._queue += parts
        if not handler.copied and (
            len(contents) < _LONG or not ATOMS.issuperset(map(type, contents))
        ):
            self._queue += contents
        return entry

    def _visit_object(self, obj: Any, layout: Layout) -> None:
        parts = layout.handler.parts(obj) + [SlotMember(obj, member) for member in layout.slots]
        if layout.attributes:
            parts.append(layout.attributes(obj))
        self._add_whole(obj, layout.handler, parts)

    def _visit_function(self, fn: FunctionType) -> None:
        self._add_whole(fn, FUNCTION, [vars(fn), *(fn.__closure__ or ())])

    def _visit_method(self, method: MethodType) -> None:
        self._add_whole(method, FIXED, [method.__func__, method.__self__])

    def _visit_namespace(self, owner: Any) -> None:
        """Look into a class or a Python module, which data alone does not call for."""
