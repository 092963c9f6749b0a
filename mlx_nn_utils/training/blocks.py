"""Finding a model's repeated blocks, and recomputing them for the length of a call."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.nn as nn

from .. import trees
from ..policies import Policy, lenient, require_matches
from ..recompute.hooks import RECOMPUTE, hooked, plain_class
from ..recompute.remat import RecomputeHook, submodule_paths
from ..recompute.scanned_module import ScannedModule


def repeated_blocks(node: Any) -> Iterator[nn.Module]:
    """Give the outermost modules that stand in a list or dict beside others of their class.

    A single layer, such as each Linear of a Sequential, counts only if all beside it are alike.
    """
    if isinstance(node, ScannedModule) or not isinstance(node, (dict, list, tuple)):
        return
    members = [child for _, child in trees.children(node)]
    classes = Counter(plain_class(m) for m in members if isinstance(m, nn.Module) and callable(m))
    for member in members:
        count = classes[plain_class(member)] if isinstance(member, nn.Module) else 0
        if trees.is_branch(node) and count > 1 and (count == len(members) or _is_composite(member)):
            yield member
        else:
            yield from repeated_blocks(member)


def _is_composite(module: nn.Module) -> bool:
    return bool(trees.leaves(module.children()))


def require_paths(blocks: list[nn.Module], policy: Policy) -> None:
    """Raise if ``policy`` names a submodule that none of ``blocks`` has."""
    require_matches(policy, {path for block in blocks for path in submodule_paths(block)})


def recomputing(model: nn.Module, policy: Policy | None) -> AbstractContextManager[None]:
    """Checkpoint the repeated blocks of ``model`` until the block of code ends."""
    if policy is None:
        return nullcontext()
    return hooked(list(repeated_blocks(model)), RECOMPUTE, RecomputeHook(lenient(policy)))
