"""The state that code reaches by name: globals and class attributes.

Names are followed in the user's own code only. Following them through installed packages would
visit most of the interpreter on every call.
"""

import dis
import sys
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

MISSING: Any = type("Missing", (), {"__slots__": ()})()
"""Stands for a name, slot or cell that holds nothing."""


@lru_cache(maxsize=4096)
def is_users(module_name: str | None) -> bool:
    """Tell whether a Python module is neither installed, standard nor this library."""
    package = str(module_name).partition(".")[0]
    if package == "__main__":  # Under a profiler or a notebook, its file may be the runner's.
        return True
    if package in sys.stdlib_module_names or package in ("mlx", "mlx_nn_utils"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    file += getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return "site-packages" not in file and "dist-packages" not in file


class Names:
    """Some names of a namespace."""

    __slots__ = ("names", "namespace")

    def __init__(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        self.namespace = namespace
        self.names = names

    def read(self) -> list[Any]:
        return [self.namespace.get(name, MISSING) for name in self.names]

    def write(self, values: list[Any]) -> None:
        for name, value in zip(self.names, values, strict=True):
            if value is MISSING:
                self.namespace.pop(name, None)
            else:
                self.namespace[name] = value


def function_parts(fn: FunctionType) -> list[Any]:
    """List what a function reaches: its cells, defaults, attributes and the globals it names."""
    parts = [fn.__code__, *(fn.__closure__ or ()), fn.__defaults__, fn.__kwdefaults__, vars(fn)]
    if not is_users(fn.__globals__.get("__name__")):
        return parts
    global_names, attribute_names = _names_in(fn.__code__)
    named = Names(fn.__globals__, global_names)
    modules = [v for v in named.read() if isinstance(v, ModuleType) and is_users(v.__name__)]
    return [*parts, named, *(Names(vars(module), attribute_names) for module in modules)]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Give the global names that ``code`` and the functions inside it use, and all their names."""
    global_names = [i.argval for i in dis.get_instructions(code) if i.opname.endswith("_GLOBAL")]
    all_names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = _names_in(constant)
            global_names += inner_globals
            all_names += inner_names
    return tuple(dict.fromkeys(global_names)), tuple(dict.fromkeys(all_names))


def read_class(cls: type) -> list[Any]:
    """List a class's attribute names and then their values, less Python's own bookkeeping."""
    own = {k: v for k, v in vars(cls).items() if not k.startswith("__") or callable(v)}
    return [*own, *own.values()]


def write_class(cls: type, contents: list[Any]) -> None:
    """Undo changes to a class since :func:`read_class` gave ``contents``."""
    wanted, present = as_dict(contents), as_dict(read_class(cls))
    for name in present.keys() - wanted.keys():
        delattr(cls, name)
    for name, value in wanted.items():
        if present.get(name, MISSING) is not value:
            setattr(cls, name, value)


def as_dict(contents: list[Any]) -> dict[Any, Any]:
    """Pair a list of keys followed by their values."""
    half = len(contents) // 2
    return dict(zip(contents[:half], contents[half:], strict=True))
