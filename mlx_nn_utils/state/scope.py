"""Finding the state that a call can read, by letting its code direct the walk.

Note [Scope]
An object that the code only steps through, as ``self`` in ``self.scale``, gives up just that
member. One that is used in any other way has *escaped*: it may reach any code. A container then
gives up all that it holds, and an instance, class or Python module those attributes that any code
found so far names. Methods are attributes, so they bring more code, until nothing is added. Once
some code reflects, as with ``vars(x)``, every escaped object gives up all its attributes.
"""

import builtins
import inspect
import operator
import os
import random
import sys
from collections.abc import Iterable
from enum import EnumMeta
from functools import lru_cache
from importlib.util import resolve_name
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import mlx.core as mx

from .boundary import is_dunder, is_trusted, names_used_by
from .code import CONSTRUCTORS, EQUALITY, Key, Steps, Uses, attribute_names, uses_of
from .entries import Entry, Names
from .handlers import BY_TYPE, DICT, FUNCTION, MISSING, SlotMember
from .layouts import Layout
from .special import REFLECTORS, UNREPEATABLE
from .walk import ATOMS, FIXED, Walk

# A dataclass's repr and equality name all its fields. A repr is taken to change no result.
_NOT_IMPLICIT = frozenset(
    {*CONSTRUCTORS, *EQUALITY, "__repr__", "__del__", "__init_subclass__", "__annotate_func__"}
)


class Scope(Walk):
    """The walk that follows code, in any package that is not trusted. See Note [Scope]."""

    def _run(self, seen: set[int]) -> None:
        self._names = Names()
        self._unnamed: dict[str, list[Any]] = {}
        self._unnamed_trusted: dict[str, list[Any]] = {}
        self._done: set[tuple[int, int]] = set()
        super()._run(seen)
        for entry in self._entries.values():
            if entry.keys is not None:
                entry.contents = entry.read()

    # Objects that have escaped.

    def _visit_object(self, obj: Any, layout: Layout) -> None:
        entry = self._add_whole(obj, layout.handler, layout.handler.parts(obj))
        if layout.attributes:
            entry.parts.append(attributes := layout.attributes(obj))
            self._open(attributes, attributes, layout.trusted_names)
        for member in layout.slots:
            self._offer(member.__name__, SlotMember(obj, member), layout.trusted_names)
        if layout.followed_classes and self._first_time(type(obj), None):
            self._open_classes(layout.followed_classes, layout.trusted_names)

    def _layout(self, obj: Any) -> Layout | None:
        layout = super()._layout(obj)
        if type(obj) is random.SystemRandom:
            self.unrepeatable.append("random.SystemRandom")
        elif layout is None or not layout.attributes:
            self._note_special(obj)
        return layout

    def _visit_namespace(self, owner: Any) -> None:
        self._note_special(owner)
        if isinstance(owner, ModuleType):
            self._open_module(vars(owner))
        elif not is_trusted(owner.__module__):
            bases = (*owner.__mro__, *inspect.getmro(type(owner)))
            followed = [base for base in bases if not is_trusted(base.__module__)]
            trusted = [names_used_by(base) for base in owner.__mro__ if base not in followed]
            self._open_classes(followed, frozenset(CONSTRUCTORS).union(*trusted))
            for subclass in type.__subclasses__(owner):
                self._offer("__subclasses__", subclass, frozenset())
            if isinstance(owner, EnumMeta):
                self._queue += owner.__members__.values()

    def _visit_method(self, method: MethodType) -> None:
        parts = [method.__func__, method.__self__]
        self._entries[id(method)] = Entry(method, FIXED, parts, [])
        self._bind(*parts)

    def _visit_function(self, fn: FunctionType) -> None:
        self._note_special(fn)
        if is_trusted(fn.__globals__.get("__name__")):
            self.met.append(fn.__code__)
            super()._visit_function(fn)
            return
        uses = uses_of(fn.__code__)
        cells = dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))
        entry = self._add_whole(fn, FUNCTION, [vars(fn)])
        entry.parts.append(self._partial(fn.__globals__).obj)
        self._learn(uses.names)
        for name, steps in uses.global_paths:
            value = self._member(fn.__globals__, name)
            self._start(vars(builtins).get(name, MISSING) if value is MISSING else value, steps)
        for name, steps in uses.cell_paths:
            entry.parts.append(cells[name])
            self._start(self._content(cells[name]), steps)
        self._follow_rare_uses(fn, uses)

    def _follow_rare_uses(self, fn: FunctionType, uses: Uses) -> None:
        for name in uses.imports:
            self._queue += _imported(name, fn.__globals__)
        if uses.constructs:
            self._learn(CONSTRUCTORS)
        if uses.reads_globals:
            self._open_module(fn.__globals__)
        if uses.reflects or uses.reads_globals:
            self._reflect()
        self.unrepeatable += [f"{name}() in {fn.__qualname__}" for name in uses.unrepeatable]

    def _note_special(self, obj: Any) -> None:
        """Account for what a few trusted callables read."""
        if id(obj) in REFLECTORS or type(obj) in (operator.attrgetter, operator.methodcaller):
            self._reflect()
        elif id(obj) in UNREPEATABLE:
            self.unrepeatable.append(UNREPEATABLE[id(obj)])
        elif obj is mx.checkpoint or obj is mx.custom_function:
            self.met.append(obj)
        elif obj is os.getenv:
            self._queue.append(os.environ)

    # Attributes by name.

    def _open(self, owner: Any, members: Any, always: frozenset[str]) -> None:
        """Follow the members of a dict or class that are named, now or later, or in ``always``."""
        entry = self._partial(owner)
        if entry.keys is None:
            return
        entry.names, entry.keys = self._names, always | set(entry.keys) if entry.keys else always
        if always.issuperset(members):
            self._queue += members.values()
            return
        for name, value in list(members.items()):
            self._offer(name, value, always)

    def _open_classes(self, classes: Iterable[type], always: frozenset[str]) -> None:
        for cls in classes:
            self._open(cls, vars(cls), always.union(_implicit_methods(cls)))

    def _open_module(self, members: dict[str, Any]) -> None:
        if not is_trusted(members.get("__name__")):
            self._open(members, members, frozenset({"__getattr__"}))
            return
        for name, value in list(members.items()):
            named = name in self._names
            (self._queue if named else self._unnamed_trusted.setdefault(name, [])).append(value)

    def _offer(self, name: str, value: Any, always: frozenset[str]) -> None:
        names = self._names
        if name in names or name in always or (names.all_public and not is_dunder(name)):
            self._queue.append(value)
        else:
            self._unnamed.setdefault(name, []).append(value)

    def _learn(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._names:
                self._names.add(name)
                self._queue += self._unnamed.pop(name, ())
                self._queue += self._unnamed_trusted.pop(name, ())

    def _reflect(self) -> None:
        self._names.all_public = True
        for name in [name for name in self._unnamed if not is_dunder(name)]:
            self._queue += self._unnamed.pop(name)

    # Paths.

    def _start(self, obj: Any, steps: Steps) -> None:
        """Follow a path from a global or a cell. ``mx.log`` names nobody else's ``log``."""
        while steps and isinstance(obj, ModuleType) and is_trusted(obj.__name__):
            obj, steps = getattr(obj, str(steps[0]), MISSING), steps[1:]
        self._learn(attribute_names(steps))
        self._follow(obj, steps)

    def _follow(self, obj: Any, steps: Steps) -> None:
        if obj is MISSING or id(obj) in self._marked or type(obj) in ATOMS:
            return
        step = steps[0] if steps else None
        if isinstance(step, Key) and type(obj) is dict:
            self._follow(self._member(obj, step.value), steps[1:])
        elif not isinstance(step, str):
            self._queue.append(obj)
        elif isinstance(obj, ModuleType) and step in vars(obj) and not is_trusted(obj.__name__):
            self._follow(self._member(vars(obj), step), steps[1:])
        elif isinstance(obj, type) and type(obj) is type:
            self._follow_in_class(obj, None, step, steps[1:])
        elif isinstance(obj, (type, ModuleType, FunctionType)):
            self._queue.append(obj)
        elif (layout := self._layout(obj)) and layout.plain_access:
            self._follow_in_instance(obj, layout, step, steps[1:])
        else:
            self._queue.append(obj)

    def _follow_in_instance(self, obj: Any, layout: Layout, name: str, rest: Steps) -> None:
        attributes = [layout.attributes(obj)] if layout.attributes else []
        if id(obj) not in self._entries:
            items: Any = None if isinstance(obj, dict) else []
            self._entries[id(obj)] = Entry(obj, layout.handler, attributes, items)
        # A Module keeps some attributes as the items of a dict.
        for members in (*attributes, obj) if isinstance(obj, dict) else attributes:
            self._follow(self._member(members, name), rest)
        self._follow_in_class(type(obj), obj, name, rest)

    def _follow_in_class(self, cls: type, instance: Any, name: str, rest: Steps) -> None:
        for base in cls.__mro__:
            trusted = is_trusted(base.__module__)
            value = vars(base).get(name, MISSING) if trusted else self._member(base, name)
            if value is not MISSING:
                break
        else:
            if instance is None:  # An attribute of type itself, such as __mro__.
                self._queue.append(cls)
            return
        if not hasattr(type(value), "__get__"):
            self._follow(value, rest)
            return
        self._queue.append(value)
        if isinstance(value, classmethod):
            self._bind(value.__func__, cls)
        elif instance is None or isinstance(value, staticmethod):
            return
        elif isinstance(value, MemberDescriptorType):
            self._follow(self._content(SlotMember(instance, value)), rest)
        else:
            accessors = (value.fget, value.fset, value.fdel) if type(value) is property else [value]
            for accessor in filter(None, accessors):
                self._bind(accessor, instance)

    def _bind(self, fn: Any, obj: Any) -> None:
        """Follow ``fn`` as it is called with ``obj`` first."""
        self._queue.append(fn)
        if id(fn) in self._marked or not self._first_time(fn, obj):
            return
        has_self = type(fn) is FunctionType and fn.__code__.co_argcount
        paths = uses_of(fn.__code__).self_paths if has_self else [()]
        # The call of one of MLX's layers reads nearly all of it, and taking it whole is faster.
        if () in paths or (fn.__name__ == "__call__" and is_trusted(fn.__module__)):
            self._queue.append(obj)
            return
        for steps in paths:
            self._follow(obj, steps)

    # Entries for parts of objects.

    def _partial(self, owner: Any) -> Entry:
        entry = self._entries.get(id(owner))
        if entry is None:
            identity = [owner.__mro__] if isinstance(owner, type) else []
            entry = self._entries[id(owner)] = Entry(owner, DICT, identity)
        return entry

    def _member(self, owner: Any, key: Any) -> Any:
        """Record one member of a dict or class, and give it."""
        entry = self._partial(owner)
        if isinstance(entry.keys, dict):
            entry.keys[key] = None
        elif entry.keys is not None and key not in entry.keys:
            entry.keys |= {key}
        members = vars(owner) if isinstance(owner, type) else owner
        return members[key] if key in members else MISSING  # noqa: SIM401

    def _content(self, holder: Any) -> Any:
        """Record what a cell or a slot holds, and give it."""
        handler = BY_TYPE[type(holder)]
        contents = handler.read(holder)
        self._entries.setdefault(id(holder), Entry(holder, handler, [], contents))
        return contents[0]

    def _first_time(self, one: Any, other: Any) -> bool:
        pair = id(one), id(other)
        if pair in self._done:
            return False
        self._done.add(pair)
        return True


@lru_cache(maxsize=1024)
def _implicit_methods(cls: type) -> tuple[str, ...]:
    """List the methods that Python calls without the code naming them."""
    return tuple(
        name
        for name, value in vars(cls).items()
        if is_dunder(name) and (callable(value) or isinstance(value, (classmethod, property)))
        if name not in _NOT_IMPLICIT
    )


def _imported(name: str, namespace: dict[str, Any]) -> list[Any]:
    """Give the loaded modules that importing ``name`` can bind."""
    try:
        name = resolve_name(name, namespace.get("__package__"))
    except ImportError:
        return []
    return [sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
