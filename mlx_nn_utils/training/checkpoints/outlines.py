"""Trees as JSON, with their arrays set apart."""

from typing import Any

import mlx.core as mx

from ... import trees
from .storage import Arrays


def outline_of(node: Any, path: str, arrays: Arrays) -> Any:
    """Turn a tree into JSON, and move its arrays to ``arrays``."""
    if isinstance(node, mx.array):
        arrays[path] = node
        return {"array": path}
    if not trees.is_branch(node):
        return node
    pairs = [[k, outline_of(x, trees.join(path, k), arrays)] for k, x in trees.children(node)]
    if isinstance(node, dict):
        return {"dict": pairs}
    return {"list" if isinstance(node, list) else "tuple": [child for _, child in pairs]}


def filled(outline: Any, arrays: Arrays) -> Any:
    """Undo :func:`outline_of`."""
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "array":
        return arrays[content]
    if kind == "dict":
        return {key: filled(child, arrays) for key, child in content}
    return {"list": list, "tuple": tuple}[kind](filled(child, arrays) for child in content)


def merged(one: Any, other: Any) -> Any:
    """Add to an outline the keys that only another of the same tree has."""
    if not isinstance(one, dict) or "array" in one:
        return one
    ((kind, content),) = one.items()
    if kind != "dict":
        return {kind: list(map(merged, content, other[kind]))}
    ours, theirs = dict(content), dict(other[kind])
    shared = {key: merged(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()}
    return {kind: list(map(list, (ours | theirs | shared).items()))}
