"""The types of options. Each reads a flag's text or a YAML value, or says what it must be."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Type = Callable[[Any], Any]
"""Raises a ValueError whose message completes "It must be ..."."""

_TRUTHS = dict.fromkeys(("true", "yes", "on", "1"), True)
_TRUTHS |= dict.fromkeys(("false", "no", "off", "0"), False)


def number(wanted: str, holds: Callable[[Any], bool] = lambda _: True) -> Type:
    """Make the type of the finite numbers for which ``holds`` is true."""

    def read(value: Any) -> Any:
        for kind in (int, float):
            with suppress(ValueError, OverflowError):
                if math.isfinite(found := kind(str(value))) and holds(found):
                    return found
        raise ValueError(wanted)

    return read


def whole(least: float = -math.inf, most: float = math.inf) -> Type:
    """Make the type of the whole numbers in a range, however they are written."""
    limits = f" of at least {least}" if most == math.inf else f" from {least} to {most}"
    wanted = "a whole number" if least == -math.inf else f"a whole number{limits}"
    read = number(wanted, lambda x: x == int(x) and least <= x <= most)
    return lambda value: int(read(value))


def size(least_without_unit: float) -> Type:
    """Make the type of sizes in bytes."""

    def read(value: Any) -> int:
        pattern = r"(\d+\.?\d*(?:E\+?\d\d?)?|\.\d+) *(?:([KMGT])(I)?)?B?"
        match = re.fullmatch(pattern, str(value).strip().upper())
        if not match or (not match[2] and float(match[1]) < least_without_unit):
            raise ValueError("a size such as 6GB or 512MiB")
        return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))

    return read


def choice(*words: str) -> Type:
    """Make the type of a few words, in any case."""

    def read(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(f"one of {', '.join(words)}")
        return word

    return read


def switch(value: Any) -> bool:
    """Read true or false."""
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise ValueError("true or false")
    return truth


def text(value: Any) -> str:
    """Read one name, alone or in a list."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, (list, dict, bool, type(None))):
        raise ValueError("one name, in quotes if need be")
    return str(value)


def names(value: Any) -> list[str]:
    """Read a list of names, or names with commas between them."""
    listed = value if isinstance(value, list) else [value]
    return [name for each in listed for name in text(each).replace(",", " ").split()]


def arguments(value: Any) -> Any:
    """Read what one of MLX's schedules or optimizers takes: numbers, truths, and lists of them."""
    if isinstance(value, list):
        return list(map(arguments, value))
    if str(value).lower() in ("true", "false", "none"):
        return _TRUTHS.get(str(value).lower())
    return number("a number, true or false, or a list of those")(value)
