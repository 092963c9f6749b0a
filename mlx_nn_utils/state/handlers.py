"""How to look inside each kind of Python object, and how to write its contents back."""

import enum
import gc
import numbers
import pickle
import random
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import mlx.core as mx

from .code import MISSING, Names, as_dict, function_parts, is_users, read_class, write_class

MAX_NUMPY_BYTES = 2**20
"""A larger NumPy array is taken to be a data set, and its contents are not copied."""

# Objects that talk to other threads or to the outside must never be wound back.
_LIVE_PACKAGES = frozenset(
    {"_io", "_thread", "asyncio", "concurrent", "io", "logging", "multiprocessing", "queue"}
    | {"socket", "subprocess", "threading", "tqdm", "unittest"}
)
_VALUE_PACKAGES = frozenset({"pathlib", "typing"})


class Opaque:
    """Base of this library's own bookkeeping objects, which snapshots do not look into."""


_CLOSED_TYPES = (Opaque, str, bytes, numbers.Number, enum.Enum, types.ModuleType)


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


def _read_dict(obj: dict[Any, Any]) -> list[Any]:
    base = OrderedDict if isinstance(obj, OrderedDict) else dict
    return [*base.keys(obj), *base.values(obj)]


def _write_dict(obj: dict[Any, Any], contents: list[Any]) -> None:
    base = OrderedDict if isinstance(obj, OrderedDict) else dict
    base.clear(obj)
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


class _Slot:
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


def _transformed_parts(fn: Any) -> list[Any]:
    return [part for part in gc.get_referents(fn) if not isinstance(part, type)]


_DICT = TypeHandler(lambda obj: [*obj, *obj.values()], _write_dict)
_CLASS = TypeHandler(read_class, write_class, lambda cls: list(cls.__bases__))
_NDARRAY = TypeHandler(lambda a: [a.shape, a.dtype.str, a.tobytes()], _write_ndarray, copied=True)
_PLAIN: dict[type, TypeHandler] = {
    types.CellType: TypeHandler(_read_cell, _write_cell),
    types.FunctionType: TypeHandler(parts=function_parts),
    types.MethodType: _attributes("__func__", "__self__"),
    types.BuiltinMethodType: _attributes("__qualname__", "__self__"),
    types.MethodWrapperType: _attributes("__qualname__", "__self__"),
    types.MappingProxyType: TypeHandler(parts=gc.get_referents),
    weakref.ref: TypeHandler(parts=lambda ref: [ref()]),
    slice: _attributes("start", "stop", "step"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    property: _attributes("fget", "fset"),
    type(mx.vmap(abs)): TypeHandler(parts=_transformed_parts),
    mx.custom_function: TypeHandler(parts=_transformed_parts),
    Names: TypeHandler(Names.read, Names.write),
    _Slot: TypeHandler(_Slot.read, _Slot.write),
    random.Random: _generator(random.Random.getstate, random.Random.setstate),
}
_BASES: dict[type, TypeHandler] = {
    dict: TypeHandler(_read_dict, _write_dict),
    list: TypeHandler(list, partial(_refill, list.extend)),
    set: TypeHandler(list, partial(_refill, set.update)),
    deque: TypeHandler(list, partial(_refill, deque.extend)),
    bytearray: TypeHandler(
        lambda b: [bytes(b)], lambda b, c: _refill(bytearray.extend, b, c[0]), copied=True
    ),
    tuple: TypeHandler(parts=list),
    frozenset: TypeHandler(parts=list),
    partial: _attributes("func", "args", "keywords"),
}


def _numpy_handler(cls: type) -> TypeHandler | None:
    """Know NumPy's types by name, so that importing this library does not import NumPy."""
    names = {base.__name__ for base in cls.__mro__}
    if "ndarray" in names:
        return _NDARRAY
    if "Generator" in names:
        return _attributes("bit_generator")
    if "BitGenerator" in names:
        return _generator(lambda g: g.state, lambda g, state: setattr(g, "state", state))
    if "RandomState" in names:
        return _generator(lambda g: g.get_state(legacy=False), lambda g, state: g.set_state(state))
    return None


def _instance_handler(cls: type) -> TypeHandler | None:
    """Combine what a builtin base holds with the instance's class, attributes and slots."""
    base = next((_BASES[b] for b in cls.__mro__ if b in _BASES), None)
    has_dict = any("__dict__" in vars(b) for b in cls.__mro__)
    slots = [
        member
        for b in cls.__mro__
        if "__slots__" in vars(b)
        for member in vars(b).values()
        if isinstance(member, types.MemberDescriptorType)
    ]
    if not has_dict and not slots:
        return base
    inherited = base or TypeHandler()

    def parts(obj: Any) -> list[Any]:
        attributes = object.__getattribute__(obj, "__dict__") if has_dict else None
        return [cls, attributes, *inherited.parts(obj), *(_Slot(obj, m) for m in slots)]

    return inherited._replace(parts=parts)


@lru_cache(maxsize=1024)
def _handler_of_type(cls: type) -> TypeHandler | None:
    if cls in _PLAIN:
        return _PLAIN[cls]
    if issubclass(cls, type):
        return _CLASS
    packages = {str(base.__module__).partition(".")[0] for base in cls.__mro__}
    if issubclass(cls, _CLOSED_TYPES) or packages & _LIVE_PACKAGES:
        return None
    if "numpy" in packages:
        return _numpy_handler(cls)
    return None if cls.__module__.partition(".")[0] in _VALUE_PACKAGES else _instance_handler(cls)


def handler_of(obj: Any) -> TypeHandler | None:
    """Tell how to look inside ``obj``; None if it is a plain value or cannot be looked into."""
    if type(obj) is dict:
        return _DICT
    handler = _handler_of_type(type(obj))  # type: ignore[arg-type]
    if handler is _CLASS and (not is_users(obj.__module__) or issubclass(obj, enum.Enum)):
        return None
    if handler is _NDARRAY and (obj.nbytes > MAX_NUMPY_BYTES or obj.dtype.hasobject):
        return None
    return None if obj is mx.random.state else handler


def global_generators() -> list[Any]:
    """List the generators behind ``random.random()`` and ``numpy.random.rand()``."""
    numpy_random = sys.modules.get("numpy.random")
    functions: list[Any] = [random.random, *([numpy_random.get_state] if numpy_random else [])]
    return [getattr(fn, "__self__", None) for fn in functions]
