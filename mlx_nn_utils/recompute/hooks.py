"""Intercepting the calls of one module instance.

Python looks ``__call__`` up on the class, and a wrapper module would rename parameters. So the
instance moves to a subclass of the same name, which no other instance is affected by.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import mlx.nn as nn

Hook = Callable[..., Any]
"""``hook(call, *args, **kwargs)`` runs in place of ``call(*args, **kwargs)``."""

RECOMPUTE, KEEP = "_recompute_hook", "_keep_hook"
"""The attributes that hold a module's hooks, innermost first."""


def plain_class(module: nn.Module) -> type[nn.Module]:
    """Give the class that ``module`` has without hooks."""
    plain: type[nn.Module] = vars(type(module)).get("_plain_class", type(module))
    return plain


@cache
def _hooked_class(plain: Any) -> Any:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = super(subclass, self).__call__
        for name in (RECOMPUTE, KEEP):
            if (hook := vars(self).get(name)) is not None:
                call = partial(hook, call)
        return call(*args, **kwargs)

    def __reduce_ex__(self: Any, protocol: int) -> Any:
        # Pickle finds a class by its name, which leads to the plain one.
        return _new_hooked, (plain,), *super(subclass, self).__reduce_ex__(max(protocol, 2))[2:]

    members = {"__call__": __call__, "__reduce_ex__": __reduce_ex__, "_plain_class": plain}
    names = {name: getattr(plain, name) for name in ("__module__", "__qualname__", "__doc__")}
    subclass: Any = type(plain)(plain.__name__, (plain,), {**members, **names, "__slots__": ()})
    return subclass


def _new_hooked(plain: Any) -> Any:
    return plain.__new__(_hooked_class(plain))


def set_hook(module: nn.Module, name: str, hook: Hook | None) -> None:
    """Give ``module`` the hook ``name``, or with None take it away."""
    if hook is None:
        vars(module).pop(name, None)
    else:
        vars(module)[name] = hook
    plain = plain_class(module)
    has_hooks = RECOMPUTE in vars(module) or KEEP in vars(module)
    object.__setattr__(module, "__class__", _hooked_class(plain) if has_hooks else plain)


@contextmanager
def hooked(modules: Sequence[nn.Module], name: str, hook: Hook) -> Iterator[None]:
    """Give ``modules`` a hook until the block ends."""
    before = [(module, vars(module).get(name), type(module)) for module in modules]
    try:
        for module in modules:
            set_hook(module, name, hook)
        yield
    finally:
        for module, old_hook, old_class in before:
            set_hook(module, name, old_hook)
            object.__setattr__(module, "__class__", old_class)
