"""A snapshot in words, to tell the user what differs between two of them."""

from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

import mlx.core as mx

from .entries import Entry
from .handlers import SlotMember, as_dict
from .snapshot import Snapshot
from .walk import ATOMS

Facts = dict[str, list[str]]
"""What stands at each path. Two objects may go by one name."""


def describe(snapshot: Snapshot, names: dict[int, str]) -> Facts:
    """Give each plain value, shape and length under a path like ``Trainer.config.rate``.

    Args:
        snapshot: The state.
        names: Names for some objects, by their ids.
    """
    names = dict(names)
    facts: Facts = defaultdict(list)
    for entry in snapshot.entries:
        name = names.get(id(entry.obj), "")
        for path, value in _members(entry, name):
            names.setdefault(id(value), path)
            if isinstance(value, mx.array):
                facts[path].append(f"an array of shape {value.shape} and dtype {value.dtype}")
            elif type(value) in ATOMS:
                facts[path].append(repr(value)[:40])
        if isinstance(entry.obj, (list, set)):
            facts[f"the length of {name}"].append(str(len(entry.contents)))
        elif entry.handler.copied and not entry.handler.generator:
            facts[name].append(f"data with the hash {hash(tuple(entry.contents)) % 2**16:04x}")
    return facts


def first_difference(before: Facts, now: Facts) -> str | None:
    """Word the first fact that two descriptions both have, and disagree on."""
    for path, facts in now.items():
        for old, new in zip(before.get(path, ()), facts, strict=False):
            if old != new:
                return f"{path} went from {old} to {new}"
    return None


def _members(entry: Entry, name: str) -> Iterator[tuple[str, Any]]:
    obj = entry.obj
    if isinstance(obj, FunctionType):
        yield from zip(obj.__code__.co_freevars, obj.__closure__ or (), strict=True)
        yield "", obj.__globals__
    elif isinstance(obj, MethodType):
        yield type(obj.__self__).__name__, obj.__self__
    elif isinstance(obj, SlotMember):
        yield f"{type(obj.owner).__name__}.{obj.member.__name__}", entry.contents[0]
    elif isinstance(obj, (dict, type)):
        prefix = obj.__name__ if isinstance(obj, type) else name
        yield from ((name or type(obj).__name__, part) for part in entry.parts)
        for key, value in as_dict(entry.contents).items():
            yield f"{prefix}.{key}" if prefix else str(key), value
    elif isinstance(obj, (list, tuple)):
        yield from ((f"{name}[{i}]", x) for i, x in enumerate(entry.contents or entry.parts))
    elif not entry.handler.copied:
        yield from ((name or type(obj).__name__, x) for x in entry.parts + entry.contents)
