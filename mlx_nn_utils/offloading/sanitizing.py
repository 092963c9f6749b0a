"""Calling a model's ``sanitize`` again, though it is written to be called once."""

from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from ..modules.hooks import plain_class


def sanitized(model: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
    """Give the weights of the files as the model names and shapes them. It stays as it is."""
    return dict(_stand_in(model).sanitize(weights)) if hasattr(model, "sanitize") else weights


def _stand_in(part: Any) -> Any:
    """Copy the modules that have a ``sanitize``, which may change them. They share all else."""
    if not (isinstance(part, nn.Module) and hasattr(part, "sanitize")):
        return part
    copy: Any = dict.__new__(_forgiving(plain_class(part)))
    vars(copy).update(vars(part))
    dict.update(copy, {key: _stand_in(child) for key, child in dict.items(part)})
    return copy


class _Forgiving:
    """Lets a module drop a child that is gone already, as Gemma 3 does with a head that is tied."""

    def __init_subclass__(cls) -> None:
        """Keep the user's own ``__init_subclass__`` from taking this for a new class."""

    def pop(self: Any, key: str, default: Any = None) -> Any:
        return dict.pop(self, key, default)

    __delitem__ = __delattr__ = pop


@cache
def _forgiving(plain: Any) -> Any:
    return type(plain)(plain.__name__, (_Forgiving, plain), {})
