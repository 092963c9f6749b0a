"""Where the search for state ends: at trusted code, and at objects marked as opaque."""

import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

_T = TypeVar("_T")

_TRUSTED_PACKAGES = frozenset(
    {"mlx", "mlx_nn_utils", "numpy"}
    # Tools whose code gets into the user's, as pytest's does with each assert.
    | {"IPython", "_pytest", "ipykernel", "pluggy", "pytest", "tqdm"}
)

_marked: dict[int, Any] = {id(obj): obj for obj in (sys.modules, mx.random.state)}

MARKED = _marked.keys()
"""A live view of the ids that :func:`marked_ids` copies."""


class Opaque:
    """Base of this library's own bookkeeping objects, which snapshots do not look into."""


def opaque(obj: _T) -> _T:
    """Mark an object as not to be looked into, and give it back.

    What it holds then costs no time, causes no new trace and is never wound back. In return,
    changes to it go unnoticed, and a write to it happens whenever the code runs: again in a
    recomputation, and only while a compiled step is traced.

    Args:
        obj: Any object or function, but no module with trainable weights. A class is marked with
            all its instances. A list, dict or tuple stays alive for good, since Python cannot
            watch for its end.

    Example:
        >>> from mlx_nn_utils import remat
        >>> runs = opaque([])
        >>> _ = mx.grad(remat(lambda x: runs.append("run") or x * x))(mx.array(1.0))
        >>> runs
        ['run', 'run']
    """
    module: Any = obj
    if isinstance(obj, nn.Module) and tree_flatten(module.trainable_parameters()):
        raise ValueError(
            f"[opaque] This {type(obj).__name__} has trainable weights, which must be followed. "
            "Freeze it first, or mark only the attribute that is in the way."
        )
    identity = id(obj)
    try:
        _marked[identity] = weakref.ref(obj, lambda _, pop=_marked.pop: pop(identity, None))  # type: ignore[misc]
    except TypeError:
        _marked[identity] = obj
    return obj


@contextmanager
def unseen(objects: Iterable[Any]) -> Iterator[None]:
    """Spare the snapshots that are taken in the block a look into objects that will not be read."""
    added = {id(obj): obj for obj in objects if id(obj) not in _marked}
    try:
        _marked.update(added)
        yield
    finally:
        for identity in added:
            _marked.pop(identity, None)


def marked_ids() -> set[int]:
    """Give the ids of the objects that are not to be looked into."""
    return set(_marked)


@lru_cache(maxsize=4096)
def is_trusted(module_name: str | None) -> bool:
    """Tell whether a Python module is MLX, NumPy, this library, the standard one or a tool.

    Their globals and class attributes hold nothing that changes a result, and following them
    would visit most of the interpreter. All other code is followed, wherever it is installed.
    """
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _TRUSTED_PACKAGES
    file = getattr(sys.modules.get(package), "__file__", None)
    # A file of the user's may have the name of a standard module.
    return not str(file).endswith(".py") or str(file).startswith(os.path.dirname(os.__file__))


def is_dunder(name: Any) -> bool:
    """Tell whether ``name`` is one of Python's own, like ``__call__``."""
    return isinstance(name, str) and name.startswith("__") and name.endswith("__")


@lru_cache(maxsize=1024)
def names_used_by(cls: type) -> frozenset[str]:
    """Give the attributes of an instance that the methods of a trusted class may read."""
    names = list(vars(cls))
    for member in vars(cls).values():
        for fn in (member, getattr(member, "fget", None), getattr(member, "__func__", None)):
            if isinstance(fn, FunctionType):
                names += _words_in(fn.__code__)
    return frozenset(name for name in names if not is_dunder(name))


def _words_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant
