"""Intercepting the calls of one module instance.

Note [Hooked class]
Python looks ``__call__`` up on the class, and a wrapper module would rename parameters. So a
module with hooks moves to a subclass of the same name, which no other instance is affected by.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache, partial
from typing import Any

import mlx.nn as nn

Hook = Callable[..., Any]
"""``hook(call, *args, **kwargs)`` runs in place of ``call(*args, **kwargs)``."""

HOOKS = "_mlx_nn_utils_hooks"
"""The attribute that holds a module's stack: ``(level, hook)`` pairs, innermost first."""


class Level(IntEnum):
    """A hook's place in the stack, which has at most one of each. Higher levels run outside.

    Pickles store these numbers.
    """

    READ = 2
    LOOKUP = 5
    SELECT = 6
    UNPACK = 7
    RECOMPUTE = 10
    KEEP = 20
    WATCH = 30
    TARGETS = 40


class _Hooked:
    """The first base of every hooked class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        """Keep the user's own ``__init_subclass__`` from taking this for a new class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__  # type: ignore[misc]
        for _, hook in vars(self).get("_mlx_nn_utils_hooks", ()):
            call = partial(hook, call)
        return call(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle finds a class by its name, which leads to the plain one.
        return new_hooked, (plain_class(self),), *super().__reduce_ex__(max(protocol, 2))[2:]

    def __setstate__(self: Any, state: Any) -> None:
        if hasattr(plain := plain_class(self), "__setstate__"):
            plain.__setstate__(self, state)
        else:
            attributes, slots = state if isinstance(state, tuple) else (state, {})
            vars(self).update(attributes)
            for name, value in slots.items():
                setattr(self, name, value)
        if "_recompute_hook" in vars(self):  # A pickle from before hooks were a stack.
            set_hook(self, Level.RECOMPUTE, vars(self).pop("_recompute_hook"))


def _to_quantized(self: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Hand the hooks on to the module that ``nn.quantize`` puts in this one's place."""
    quantized = plain_class(self).to_quantized(self, *args, **kwargs)
    _set_stack(quantized, _stack(self))
    return quantized


@cache
def _hooked_class(plain: Any) -> Any:
    members = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    if hasattr(plain, "to_quantized"):
        members["to_quantized"] = _to_quantized
    return type(plain)(plain.__name__, (_Hooked, plain), members | {"__slots__": ()})


def new_hooked(plain: Any) -> Any:
    """Make an empty module with hooks, for pickle to fill."""
    return plain.__new__(_hooked_class(plain))


def plain_class(module: Any) -> Any:
    """Give the class that ``module`` has without hooks."""
    cls = type(module)
    return cls.__bases__[1] if cls.__bases__[0] is _Hooked else cls


def _stack(module: nn.Module) -> dict[int, Hook]:
    return dict(vars(module).get(HOOKS, ()))


def _set_stack(module: nn.Module, stack: dict[int, Hook]) -> None:
    plain = plain_class(module)
    if stack:
        vars(module)[HOOKS] = tuple(sorted(stack.items()))
    else:
        vars(module).pop(HOOKS, None)
    object.__setattr__(module, "__class__", _hooked_class(plain) if stack else plain)


def set_hook(module: nn.Module, level: Level, hook: Hook | None) -> None:
    """Give ``module`` a hook at ``level``, or with None take it away."""
    stack = {**_stack(module), int(level): hook}
    _set_stack(module, {place: hook for place, hook in stack.items() if hook is not None})


def hook_at(module: nn.Module, level: Level) -> Hook | None:
    """Give the module's hook at ``level``, if it has one."""
    return _stack(module).get(level)


@contextmanager
def hooked(modules: Sequence[nn.Module], level: Level, hook: Hook | None) -> Iterator[None]:
    """Give ``modules`` a hook, or none at ``level``, until the block ends."""
    before = [(module, vars(module).get(HOOKS), type(module)) for module in modules]
    try:
        for module in modules:
            set_hook(module, level, hook)
        yield
    finally:
        # The very same stack comes back, so that no snapshot sees a change.
        for module, stack, cls in before:
            if stack is None:
                vars(module).pop(HOOKS, None)
            else:
                vars(module)[HOOKS] = stack
            object.__setattr__(module, "__class__", cls)
