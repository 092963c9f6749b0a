"""A row, what can be wrong with it, and the limits on its size."""

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..config import Config
from ..errors import Error

MAX_CHARACTERS = 4_000_000
"""About a million tokens, which take a gigabyte while they are made."""
MAX_TURNS = 10_000
MAX_DEPTH = 64

TOO_LONG = f"the row has more than {MAX_CHARACTERS:,} characters. Split it, or remove it"
_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep. Flatten it, or remove it"


class BadRow(Error):
    """What is wrong with a row. Its place is added by whoever read it."""


class NoReplies(BadRow):
    """Replies were asked of rows that are plain text."""


class WouldDrop(BadRow):
    """A part of a row would be lost, and ``allow_dropping`` does not list its ``name``."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class Features(NamedTuple):
    """The names of the columns that the user may choose."""

    prompt: str
    completion: str
    chat: str
    text: str

    @classmethod
    def of(cls, config: Config) -> "Features":
        """Take the names that are given, and the usual ones for the rest."""
        return cls(
            config.prompt_feature or "prompt",
            config.completion_feature or "completion",
            config.chat_feature or "messages",
            config.text_feature or "text",
        )


class Row:
    """One row, and what became of it.

    Attributes:
        values: Its columns. Those that we know have their usual spelling.
        first: The values of its source's first row, whose form it must have.
        config: The options, with its source's own ``features``.
        adjustments: What was done to it, each as a phrase that follows "3 rows".
        remarks: Such phrases for what the user may not expect of a row that is taken as it is.
        ignored: The columns that were not used.
    """

    __slots__ = ("adjustments", "config", "features", "first", "ignored", "remarks", "values")

    def __init__(
        self, values: dict[str, Any], first: dict[str, Any], config: Config, features: Features
    ) -> None:
        self.values, self.first, self.config, self.features = values, first, config, features
        self.adjustments: set[str] = set()
        self.remarks: set[str] = set()
        self.ignored: set[str] = set()

    def require(self, *keys: str) -> None:
        """Raise unless the row has these columns."""
        for key in keys:
            if key not in self.values:
                raise BadRow(
                    f"the row has no {key!r}, as the file's first row has. Write all rows of a "
                    "file in one form, with the same columns"
                )

    def string(self, key: str) -> str:
        """Give a column that must be text."""
        if isinstance(value := self.values[key], str):
            return value
        found = "empty, null or NaN" if value is None else f"a {type(value).__name__}"
        raise BadRow(f"{key!r} must be a string, but it is {found}. Mend the row, or remove it")

    def drop(self, name: str, fault: str, cure: str, instead: str = "train without it") -> None:
        """Go on without a part of the row if the user has agreed to that, or else raise."""
        if name.lower() not in map(str.lower, self.config.allow_dropping):
            way_out = f"to {instead}, put allow_dropping: [{name}] into --config"
            raise WouldDrop(f"{fault}. {cure}; or, {way_out}", name)
        self.adjustments.add(f"lose their {name}, as allow_dropping permits")


def is_blank(value: Any) -> bool:
    """Tell whether a value holds nothing. Zero and false are something."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, (list, dict)) and not value)


@lru_cache(1024)
def usual_name(key: str) -> str:
    """Spell a key as ours are: ``System Prompt`` is ``system_prompt``."""
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(items)) < len(items):
        for key, value in items:
            if found[key] != value:
                raise BadRow(f"the key {key!r} comes twice, with two values. Keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Give the JSON value at ``start``, and where it ends.

    Raises:
        json.JSONDecodeError: If there is none.
        BadRow: If it is beyond the limits.
    """
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise BadRow(_TOO_DEEP) from None
    except (BadRow, json.JSONDecodeError):
        raise
    except ValueError:
        raise BadRow("a number has thousands of digits. Put it in quotes") from None
    brackets = text.count("[", start, end) + text.count("{", start, end)
    if end - start > MAX_CHARACTERS or brackets > MAX_DEPTH:
        as_json(value)
    return value, end


def load_json(text: str) -> Any:
    """Give the one JSON value of a text, or raise as :func:`decode_json` does."""
    value, end = decode_json(text, len(text) - len(text.lstrip()))
    if text[end:].strip():
        raise json.JSONDecodeError("Extra data", text, end)
    return value


def from_json(value: Any, what: str) -> Any:
    """Parse ``value`` if it is a string."""
    try:
        return load_json(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        fault = f"{what} holds a string that is not JSON ({error.msg})"
        raise BadRow(f"{fault}. Write lists and objects with json.dumps") from None


def as_json(row: Any, is_arrow: bool = False) -> Any:
    """Copy a row from Python as lists and dicts, and raise if it is beyond the limits.

    Arrow gives each object in a column the keys of all the others, as None. Those are left out.
    """
    size = 0

    def copy(value: Any, depth: int, is_filled: bool) -> Any:
        nonlocal size
        size += len(value) if isinstance(value, str) else 1
        if size > MAX_CHARACTERS or depth > MAX_DEPTH:
            raise BadRow(_TOO_DEEP if depth > MAX_DEPTH else TOO_LONG)
        if isinstance(value, (np.ndarray, np.generic)):
            value, is_filled = value.tolist(), True  # That is how pandas holds Arrow's lists.
        if isinstance(value, str) or value is None:
            return value
        if isinstance(value, (list, tuple)):
            return [copy(item, depth + 1, is_filled) for item in value]
        if isinstance(value, Mapping):
            items = (p for p in value.items() if not (is_filled and depth and p[1] is None))
            return {
                copy(str(key), depth, False): copy(item, depth + 1, is_filled)
                for key, item in items
            }
        return value

    return copy(row, 0, is_arrow)


def is_nan(value: Any) -> bool:
    """Tell pandas' mark of a missing value."""
    return isinstance(value, float) and math.isnan(value)
