"""Finding a model's repeated blocks."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import mlx.nn as nn

from .. import trees
from .hooks import plain_class


def repeated_blocks(node: Any, skip: type) -> Iterator[nn.Module]:
    """Give the outermost modules that stand in a list or dict beside others of their class.

    A single layer, such as each Linear of a Sequential, counts only if all beside it are alike.
    Modules of the class ``skip`` are not looked into.
    """
    if isinstance(node, skip) or not isinstance(node, (dict, list, tuple)):
        return
    members = [child for _, child in trees.children(node)]
    classes = Counter(plain_class(m) for m in members if isinstance(m, nn.Module) and callable(m))
    for member in members:
        count = classes[plain_class(member)] if isinstance(member, nn.Module) else 0
        if trees.is_branch(node) and count > 1 and (count == len(members) or _is_composite(member)):
            yield member
        else:
            yield from repeated_blocks(member, skip)


def _is_composite(module: nn.Module) -> bool:
    return bool(trees.leaves(module.children()))


def submodule_paths(module: nn.Module) -> list[str]:
    """List the paths that a policy sees in ``module``."""
    return [path for path, _ in module.named_modules() if path]
