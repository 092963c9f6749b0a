"""How to look inside each kind of Python object, and how to write its contents back."""

import array
import enum
import gc
import numbers
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from .boundary import Opaque, is_trusted, names_used_by

MISSING: Any = type("Missing", (), {"__slots__": ()})()
"""Stands for a name, slot or cell that holds nothing."""

MAX_NUMPY_BYTES = 2**20
"""A larger NumPy array is taken to be a data set, and its contents are not copied."""

# Objects that talk to other threads or to the outside must never be wound back.
_LIVE_PACKAGES = frozenset(
    {"_io", "_thread", "asyncio", "concurrent", "io", "logging", "multiprocessing", "queue"}
    | {"socket", "subprocess", "threading", "tqdm", "unittest"}
)
_VALUE_PACKAGES = frozenset({"pathlib", "typing"})
_INTERCEPTORS = frozenset({"__getattr__", "__getattribute__", "__setattr__", "__delattr__"})
_VALUE_TYPES = (str, bytes, numbers.Number, enum.Enum)


def _nothing(_: Any) -> list[Any]:
    return []


class TypeHandler(NamedTuple):
    """The way to handle the objects of one type."""

    read: Callable[[Any], list[Any]] = _nothing
    """List the contents that can change."""
    write: Callable[[Any, list[Any]], None] | None = None
    """Put such a list back."""
    parts: Callable[[Any], list[Any]] = _nothing
    """List what the object holds for good."""
    copied: bool = False
    """The contents are fresh copies, to be compared by value and not looked into."""
    generator: bool = False
    """The contents are the state of a random generator."""


def as_dict(contents: list[Any]) -> dict[Any, Any]:
    """Pair a list of keys followed by their values."""
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))


def _read_dict(obj: dict[Any, Any]) -> list[Any]:
    base = OrderedDict if isinstance(obj, OrderedDict) else dict
    return [*base.keys(obj), *base.values(obj)]


def _write_dict(obj: dict[Any, Any], contents: list[Any]) -> None:
    base = OrderedDict if isinstance(obj, OrderedDict) else dict
    base.clear(obj)
    if base is dict:
        dict.update(obj, as_dict(contents))
    else:
        for key, value in as_dict(contents).items():
            base.__setitem__(obj, key, value)


def _refill(add: Callable[[Any, Any], None], obj: Any, contents: list[Any]) -> None:
    obj.clear()
    add(obj, contents)


def _read_cell(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return [MISSING]


def _write_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents[0] is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = contents[0]


def _read_variable(variable: ContextVar[Any]) -> list[Any]:
    try:
        return [variable.get()]
    except LookupError:
        return [MISSING]


def _write_variable(variable: ContextVar[Any], contents: list[Any]) -> None:
    # A variable cannot be unset, so replays and traces run in a copy of the context.
    if contents[0] is not MISSING:
        variable.set(contents[0])


class Slot:
    """One entry of an object's ``__slots__``."""

    __slots__ = ("member", "owner")

    def __init__(self, owner: Any, member: types.MemberDescriptorType) -> None:
        self.owner = owner
        self.member = member

    def read(self) -> list[Any]:
        try:
            return [self.member.__get__(self.owner)]
        except AttributeError:
            return [MISSING]

    def write(self, contents: list[Any]) -> None:
        if contents[0] is not MISSING:
            self.member.__set__(self.owner, contents[0])
            return
        with suppress(AttributeError):
            self.member.__delete__(self.owner)


def _attributes(*names: str) -> TypeHandler:
    return TypeHandler(parts=lambda obj: [getattr(obj, name) for name in names])


def _generator(get: Callable[[Any], Any], put: Callable[[Any, Any], None]) -> TypeHandler:
    return TypeHandler(
        lambda obj: [pickle.dumps(get(obj))],
        lambda obj, contents: put(obj, pickle.loads(contents[0])),
        copied=True,
        generator=True,
    )


def _write_ndarray(array: Any, contents: list[Any]) -> None:
    array.flat = sys.modules["numpy"].frombuffer(contents[2], array.dtype)


def _cached(fn: Any) -> list[Any]:
    """List what an ``lru_cache`` holds, in an order that its hits do not change."""
    held = [x for x in gc.get_referents(fn) if x is not vars(fn) and x is not fn.__wrapped__]
    table = next(x for x in reversed(held) if type(x) is dict)
    if fn.cache_info().maxsize is None:
        return list(table.values())
    return sorted((x for x in held if x is not table), key=id)


def _value(base: Any, obj: Any) -> list[Any]:
    return list(base.__getnewargs__(obj))


def _behind_proxy(proxy: Any) -> list[Any]:
    try:
        return [proxy.__repr__.__self__]
    except (AttributeError, ReferenceError):
        return []


def _write_array(obj: Any, contents: list[Any]) -> None:
    obj[:] = array.array(obj.typecode, contents[0])


def _transformed_parts(fn: Any) -> list[Any]:
    return [part for part in gc.get_referents(fn) if not isinstance(part, type)]


DICT = TypeHandler(lambda obj: [*obj, *obj.values()], _write_dict)
CACHE = TypeHandler(
    lambda fn: [fn.cache_info().misses, *map(id, _cached(fn))],
    lambda fn, contents: None,
    lambda fn: [fn.__wrapped__, *_cached(fn)],
    copied=True,
)
"""An ``lru_cache``, whose filling can be noticed but not undone."""
_DICT_VIEWS: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
_NDARRAY = TypeHandler(lambda a: [a.shape, a.dtype.str, a.tobytes()], _write_ndarray, copied=True)
_PLAIN: dict[type, TypeHandler] = {
    types.CellType: TypeHandler(_read_cell, _write_cell),
    ContextVar: TypeHandler(_read_variable, _write_variable),
    type(cache(abs)): CACHE,
    types.BuiltinMethodType: _attributes("__qualname__", "__self__"),
    types.MethodWrapperType: _attributes("__qualname__", "__self__"),
    types.MappingProxyType: TypeHandler(parts=gc.get_referents),
    **dict.fromkeys(weakref.ProxyTypes, TypeHandler(parts=_behind_proxy)),
    **{type(v): TypeHandler(parts=gc.get_referents) for v in _DICT_VIEWS},
    array.array: TypeHandler(lambda obj: [obj.tobytes()], _write_array, copied=True),
    slice: _attributes("start", "stop", "step"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    property: _attributes("fget", "fset", "fdel"),
    type(mx.vmap(abs)): TypeHandler(parts=_transformed_parts),
    mx.custom_function: TypeHandler(parts=_transformed_parts),
    Slot: TypeHandler(Slot.read, Slot.write),
}
_BASES: dict[type, TypeHandler] = {
    dict: TypeHandler(_read_dict, _write_dict),
    defaultdict: TypeHandler(_read_dict, _write_dict, lambda obj: [obj.default_factory]),
    list: TypeHandler(list, partial(_refill, list.extend)),
    set: TypeHandler(list, partial(_refill, set.update)),
    deque: TypeHandler(list, partial(_refill, deque.extend)),
    bytearray: TypeHandler(
        lambda b: [bytes(b)], lambda b, c: _refill(bytearray.extend, b, c[0]), copied=True
    ),
    tuple: TypeHandler(parts=list),
    frozenset: TypeHandler(parts=list),
    partial: _attributes("func", "args", "keywords"),
    weakref.ref: TypeHandler(parts=lambda ref: [weakref.ref.__call__(ref)]),
    random.SystemRandom: TypeHandler(),
    random.Random: _generator(random.Random.getstate, random.Random.setstate),
    # For a subclass of the user's, which may have attributes beside its value.
    **{cls: TypeHandler(parts=partial(_value, cls)) for cls in (bytes, float, int, str)},
}


def _numpy_handler(cls: type) -> TypeHandler | None:
    """Know NumPy's types by name, so that importing this library does not import NumPy."""
    names = {base.__name__ for base in cls.__mro__}
    if "ndarray" in names:
        return _NDARRAY
    if "Generator" in names:
        return _attributes("bit_generator")
    if "BitGenerator" in names:
        own = _generator(lambda g: g.state, lambda g, state: setattr(g, "state", state))
        return own._replace(parts=lambda g: [g.seed_seq])
    if "SeedSequence" in names:
        return _generator(lambda s: s.state, lambda s, state: s.__init__(**state))
    if "vectorize" in names:
        return _attributes("pyfunc")
    if "RandomState" in names:
        return _generator(lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state))
    return None


class Layout(NamedTuple):
    """Where the instances of a class keep things."""

    handler: TypeHandler
    """For all but the attributes."""
    attributes: Callable[[Any], dict[str, Any]] | None = None
    slots: tuple[types.MemberDescriptorType, ...] = ()
    followed_classes: tuple[type, ...] = ()
    """The class and its bases, less the trusted ones."""
    trusted_names: frozenset[str] = frozenset()
    """The attributes that the trusted ones read."""
    plain_access: bool = False
    """``obj.name`` reads nothing but that name."""


def _own_dict(obj: Any) -> Any:
    return object.__getattribute__(obj, "__dict__")


def _instance_layout(cls: type) -> Layout | None:
    bases = cls.__mro__[:-1]
    handler = next((_BASES[base] for base in bases if base in _BASES), None)
    attributes = _own_dict if any("__dict__" in vars(base) for base in bases) else None
    slots = tuple(
        member
        for base in bases
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if isinstance(member, types.MemberDescriptorType)
    )
    followed = tuple(base for base in bases if not is_trusted(base.__module__))
    if not (handler or attributes or slots or any(map(_has_python_methods, followed))):
        return None
    names = frozenset().union(*(names_used_by(base) for base in bases if base not in followed))
    intercepts = any(
        isinstance(vars(base).get(name), types.FunctionType) or name == "__getattr__"
        for base in bases
        if base is not nn.Module
        for name in _INTERCEPTORS & vars(base).keys()
    )
    plain = not intercepts and (handler is None or issubclass(cls, nn.Module))
    return Layout(handler or TypeHandler(), attributes, slots, followed, names, plain)


def _has_python_methods(cls: type) -> bool:
    return any(isinstance(member, types.FunctionType) for member in vars(cls).values())


@lru_cache(maxsize=4096)
def _layout_of_type(cls: type) -> Layout | None:
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if cls in _PLAIN or "numpy" in packages:
        handler = _PLAIN.get(cls) or _numpy_handler(cls)
        return handler and Layout(handler)
    if issubclass(cls, threading.local):
        return (_instance_layout(cls) or Layout(TypeHandler()))._replace(attributes=vars)
    is_live = bool(packages & _LIVE_PACKAGES)
    is_value = (
        issubclass(cls, _VALUE_TYPES) or str(cls.__module__).partition(".")[0] in _VALUE_PACKAGES
    )
    if issubclass(cls, Opaque) or (is_trusted(cls.__module__) and (is_live or is_value)):
        return None
    layout = _instance_layout(cls)
    # In the user's subclass of a thread or a logger, only the user's own attributes count.
    return layout._replace(trusted_names=frozenset()) if layout and is_live else layout


def layout_of(obj: Any) -> Layout | None:
    """Tell how to look inside ``obj``; None if it is a plain value or cannot be looked into."""
    layout = _layout_of_type(type(obj))  # type: ignore[arg-type]
    if layout and layout.handler is _NDARRAY:
        return None if obj.nbytes > MAX_NUMPY_BYTES or obj.dtype.hasobject else layout
    return layout
