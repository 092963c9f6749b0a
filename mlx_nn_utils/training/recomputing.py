"""Recomputing a model's repeated blocks for the length of a step."""

import warnings
from contextlib import AbstractContextManager, nullcontext

import mlx.nn as nn

from ..modules.blocks import repeated_blocks, submodule_paths
from ..modules.hooks import Level, hooked
from ..policies import Policy, require_matches, require_policy, without_path_check
from ..recompute.remat import RecomputeHook
from ..recompute.scanned_module import ScannedModule


def recomputing(model: nn.Module, policy: Policy | None) -> AbstractContextManager[None]:
    """Checkpoint the repeated blocks of ``model`` until the block of code ends."""
    if policy is None:
        return nullcontext()
    blocks = list(repeated_blocks(model, ScannedModule))
    return hooked(blocks, Level.RECOMPUTE, RecomputeHook(without_path_check(policy)))


def check_blocks(model: nn.Module, policy: Policy) -> None:
    """Raise or warn if ``policy`` cannot act on the blocks of ``model``."""
    require_policy(policy)
    if blocks := list(repeated_blocks(model, ScannedModule)):
        require_matches(policy, {path for block in blocks for path in submodule_paths(block)})
    elif not any(isinstance(module, ScannedModule) for module in model.modules()):
        warnings.warn(
            "[make_train_step] remat_policy has no effect: the model has no repeated blocks (a "
            "list of modules of one class). Call checkpoint_inplace on the modules to recompute.",
            stacklevel=3,
        )
