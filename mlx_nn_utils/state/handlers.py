"""How to look inside each kind of Python object, and how to write its contents back."""

import array
import gc
import pickle
import random
import sys
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

import mlx.core as mx

MISSING: Any = type("Missing", (), {"__slots__": ()})()
"""Stands for a name, slot or cell that holds nothing."""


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
    for key, value in as_dict(contents).items():
        base.__setitem__(obj, key, value)


def _refill(add: Callable[[Any, Any], None], obj: Any, contents: list[Any]) -> None:
    obj.clear()
    add(obj, contents)


def _one(get: Callable[[Any], Any], *if_empty: type[Exception]) -> Callable[[Any], list[Any]]:
    """Make the reader for a holder of one object, where ``get`` raises if there is none."""

    def read(holder: Any) -> list[Any]:
        try:
            return [get(holder)]
        except if_empty:
            return [MISSING]

    return read


def _write_cell(cell: types.CellType, contents: list[Any]) -> None:
    if contents[0] is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = contents[0]


def _write_variable(variable: ContextVar[Any], contents: list[Any]) -> None:
    # A variable cannot be unset, so replays and traces run in a copy of the context.
    if contents[0] is not MISSING:
        variable.set(contents[0])


class SlotMember:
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


def _write_array(obj: Any, contents: list[Any]) -> None:
    obj[:] = array.array(obj.typecode, contents[0])


def _transformed_parts(fn: Any) -> list[Any]:
    return [part for part in gc.get_referents(fn) if not isinstance(part, type)]


DICT = TypeHandler(lambda obj: [*obj, *obj.values()], _write_dict)
FUNCTION = TypeHandler(lambda fn: [fn.__code__, fn.__defaults__, fn.__kwdefaults__])
"""No call changes these, but a notebook's reloading does."""
CACHE = TypeHandler(
    lambda fn: [fn.cache_info().misses, *map(id, _cached(fn))],
    lambda fn, contents: None,
    lambda fn: [fn.__wrapped__, *_cached(fn)],
    copied=True,
)
"""An ``lru_cache``, whose filling can be noticed but not undone."""
_PROXY = TypeHandler(parts=_one(attrgetter("__repr__.__self__"), AttributeError, ReferenceError))
_DICT_VIEWS: tuple[Any, ...] = ({}.keys(), {}.values(), {}.items())
NDARRAY = TypeHandler(lambda a: [a.shape, a.dtype.str, a.tobytes()], _write_ndarray, copied=True)
BY_TYPE: dict[type, TypeHandler] = {
    types.CellType: TypeHandler(_one(attrgetter("cell_contents"), ValueError), _write_cell),
    ContextVar: TypeHandler(_one(ContextVar.get, LookupError), _write_variable),
    type(cache(abs)): CACHE,
    types.BuiltinMethodType: _attributes("__qualname__", "__self__"),
    types.MethodWrapperType: _attributes("__qualname__", "__self__"),
    types.MappingProxyType: TypeHandler(parts=gc.get_referents),
    **dict.fromkeys(weakref.ProxyTypes, _PROXY),
    **{type(v): TypeHandler(parts=gc.get_referents) for v in _DICT_VIEWS},
    array.array: TypeHandler(lambda obj: [obj.tobytes()], _write_array, copied=True),
    slice: _attributes("start", "stop", "step"),
    staticmethod: _attributes("__func__"),
    classmethod: _attributes("__func__"),
    property: _attributes("fget", "fset", "fdel"),
    type(mx.vmap(abs)): TypeHandler(parts=_transformed_parts),
    mx.custom_function: TypeHandler(parts=_transformed_parts),
    SlotMember: TypeHandler(SlotMember.read, SlotMember.write),
}
if hasattr(types, "LazyImportType"):  # Python 3.15
    BY_TYPE[types.LazyImportType] = TypeHandler(parts=_one(lambda x: x.resolve(), ImportError))
BY_BASE: dict[type, TypeHandler] = {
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


def numpy_handler(cls: type) -> TypeHandler | None:
    """Know NumPy's types by name, so that importing this library does not import NumPy."""
    names = {base.__name__ for base in cls.__mro__}
    if "ndarray" in names:
        return NDARRAY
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
