"""Recomputing a model's blocks for the length of a step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.nn as nn

from ..modules.blocks import Groups, repeated_blocks, submodule_paths
from ..modules.hooks import Level, hooked
from ..planning.ways import streams
from ..policies import Policy, nothing_saveable, require_matches, require_policy, without_path_check
from ..recompute.remat import RecomputeHook
from ..recompute.scanned_module import ScannedModule
from ..state.boundary import Opaque
from .advice import STOCK_STACKS, Advice


class _Calls(Opaque):
    """The groups of blocks that have been called."""

    def __init__(self) -> None:
        self.paths: set[str] = set()

    def note(self, path: str, hook: Any, call: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        self.paths.add(path)
        return hook(call, *args, **kw)


@contextmanager
def recomputing(model: nn.Module, policy: Policy | None, advice: Advice) -> Iterator[None]:
    """Checkpoint the repeated blocks under ``policy``, and stock stacks exactly, for a while."""
    groups, calls = _blocks(model, advice) if policy else {}, _Calls()
    with ExitStack() as undo:
        for stack in model.modules():
            if isinstance(stack, STOCK_STACKS) and stack.checkpoint:
                undo.callback(setattr, stack, "checkpoint", stack.checkpoint)
                stack.checkpoint = False
                undo.enter_context(_recomputed(stack.layers, RecomputeHook(nothing_saveable)))
        for path, blocks in groups.items():
            hook = RecomputeHook(without_path_check(policy or nothing_saveable))
            undo.enter_context(_recomputed(blocks, partial(calls.note, path, hook)))
        yield
    hooked_paths = [path for path, blocks in groups.items() if not all(map(streams, blocks))]
    if idle := [path or "the model" for path in hooked_paths if path not in calls.paths]:
        advice.warn_once(
            "uncalled blocks",
            f"remat_policy has no effect on the blocks in {idle[0]}: the loss calls none of them "
            "as block(x). If it uses them through another method, wrap that method in remat.",
        )


def _recomputed(blocks: Sequence[nn.Module], hook: Any) -> Any:
    return hooked([block for block in blocks if not streams(block)], Level.RECOMPUTE, hook)


def check_policy(model: nn.Module, policy: Policy, advice: Advice) -> None:
    """Raise or warn if ``policy`` cannot act on the blocks of ``model``."""
    require_policy(policy)
    if blocks := [block for group in _blocks(model, advice).values() for block in group]:
        require_matches(policy, {path for block in blocks for path in submodule_paths(block)})


def _blocks(model: nn.Module, advice: Advice) -> Groups:
    groups = repeated_blocks(model, ScannedModule)
    if not groups and not any(isinstance(module, ScannedModule) for module in model.modules()):
        advice.warn_once(
            "no blocks",
            "remat_policy has no effect: the model has no repeated blocks, which are callable "
            "modules of one class side by side. Single layers such as Linear do not count, since "
            "recomputing them saves nothing. Call checkpoint_inplace on the modules to recompute.",
        )
    return groups
