"""The types of options. Each takes a flag's text, YAML or Python, and says what it must be."""

import os
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FiniteFloat,
    PlainSerializer,
    TypeAdapter,
    WrapValidator,
)


def must_be(wanted: str) -> WrapValidator:
    """Replace pydantic's reasons by one that completes "It must be ..."."""

    def check(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError(wanted) from None

    return WrapValidator(check)


def _number(value: Any) -> Any:
    """Read 1e3, which YAML takes for text. True is no number."""
    if isinstance(value, bool):
        raise ValueError
    for kind in (int, float) if isinstance(value, str) else ():
        with suppress(ValueError):
            return kind(value)
    return value


def _text(value: Any) -> str:
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, (list, tuple, dict, bool, type(None))):
        raise ValueError
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def _names(value: Any) -> list[str]:
    listed = value if isinstance(value, (list, tuple)) else [value]
    return [name for each in listed for name in _text(each).replace(",", " ").split()]


def _listed(value: Any) -> list[Any]:
    """Split texts at commas only, since a path may have spaces."""
    listed = value if isinstance(value, (list, tuple)) else [value]
    parts = (map(str.strip, x.split(",")) if isinstance(x, str) else [x] for x in listed)
    return [part for each in parts for part in each if part != ""]


def _functions(value: Any) -> list[Any]:
    return [each if callable(each) else _text(each) for each in _listed(value)]


def function_name(function: Any) -> str:
    """Name a function, a ``functools.partial`` of one, or an object that can be called."""
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def reward_name(entry: Any) -> str:
    """Name a reward function, whether it is given itself, as ``file.py:function``, or as stored."""
    return function_name(entry) if callable(entry) else str(entry).strip("<>").rpartition(":")[2]


def _function_names(functions: tuple[Any, ...]) -> list[str]:
    """JSON holds no code, so a callable leaves only its name, between < and >."""
    return [f"<{function_name(each)}>" if callable(each) else each for each in functions]


def _bytes(value: Any) -> Any:
    value = _number(value)
    return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value


def _not_zero(value: float) -> float:
    if not value:
        raise ValueError
    return value


def _argument(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return list(map(_argument, value))
    if (word := str(value).lower()) in ("true", "false", "none"):
        return {"true": True, "false": False}.get(word)
    if isinstance(value := _number(value), (int, float)) and abs(value) < float("inf"):
        return value
    raise ValueError("a number, true or false, or a list of those")


AnyCase = BeforeValidator(lambda value: str(value).strip().lower())

Integer = Annotated[int, BeforeValidator(_number)]
_Real = Annotated[FiniteFloat, BeforeValidator(_number)]

Whole = Annotated[Integer, must_be("a whole number")]
Count = Annotated[Integer, Field(ge=1), must_be("a whole number of at least 1")]
CountOrZero = Annotated[Integer, Field(ge=0), must_be("a whole number of at least 0")]
CountOrAll = Annotated[Integer, Field(ge=-1), must_be("a whole number of at least -1")]
Length = Annotated[Integer, Field(ge=2), must_be("a whole number of at least 2")]
Seed = Annotated[Integer, Field(ge=0, lt=2**32), must_be(f"a whole number from 0 to {2**32 - 1}")]
Rate = Annotated[_Real, Field(ge=0), must_be("a number of at least 0")]
Positive = Annotated[_Real, Field(gt=0), must_be("a number above 0")]
Scale = Annotated[_Real, AfterValidator(_not_zero), must_be("a number other than 0")]
Share = Annotated[_Real, Field(ge=0, lt=1), must_be("a number of at least 0 and below 1")]
Size = Annotated[int, Field(ge=0), BeforeValidator(_bytes), must_be("a size such as 6GB or 512MiB")]
Switch = Annotated[bool, must_be("true or false")]
Text = Annotated[str, BeforeValidator(_text), must_be("one name, in quotes if need be")]
Names = Annotated[tuple[str, ...], BeforeValidator(_names), must_be("a list of names")]
Numbers = Annotated[tuple[_Real, ...], BeforeValidator(_listed), must_be("a list of numbers")]
Functions = Annotated[
    tuple[Any, ...],
    BeforeValidator(_functions),
    must_be("a list of names or functions"),
    PlainSerializer(_function_names, when_used="json"),
]
Argument = Annotated[Any, BeforeValidator(_argument)]
"""What one of MLX's schedules or optimizers takes."""
