"""The plan of a step without a budget: one policy for all blocks, or none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import mlx.nn as nn

from .. import trees
from ..advice import Advice
from ..modules.blocks import blocks_by_path, submodule_paths
from ..modules.hooks import Level, hooked, plain_class
from ..offloading.weights import on_disk
from ..policies import Policy, nothing_saveable, require_matches, require_policy, without_path_check
from ..recompute.remat import RecomputeHook
from ..recompute.scanned_module import ScannedModule
from ..state.boundary import Opaque
from .plan import Plan
from .strategies import BlockCall, Hooks, Note, Reading, following, intercepting, stream_of

_STOCK_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)
"""MLX's modules whose ``checkpoint`` attribute turns on its own, inexact checkpointing."""


class FixedPlan(Opaque):
    """Recomputes every repeated block under ``policy``. A :class:`Planner` can take its place."""

    plan: Plan | None = None

    def __init__(
        self, model: nn.Module, policy: Policy | None, advice: Advice, is_split: bool
    ) -> None:
        self._hooks: Hooks = partial(_under, model, policy, advice) if policy else nullcontext
        self._model, self._is_split = model, is_split
        self._one_read = partial(following, model, {}, True, reading=Reading(is_shared=True))

    def hooks_for(self, batch: Any) -> Hooks:
        """Give what applies the plan to a trace of this micro-batch."""
        return self._one_read if self._is_split and on_disk(self._model) else self._hooks

    def has_room_for_two(self, run: Callable[[], Any]) -> bool:
        """Call ``run``, and tell whether twice the memory that it took would fit."""
        run()
        return True


@contextmanager
def _under(model: nn.Module, policy: Policy, advice: Advice, _: Note) -> Iterator[None]:
    def recompute(it: BlockCall) -> Any:
        hook = it.stream or RecomputeHook(without_path_check(policy))
        return hook(it.call, *it.args, **it.kwargs)

    with intercepting(model, recompute) as hooks:
        yield
    # Blocks that are frozen, or like those that are called, are a copy such as a moving average.
    called = {plain_class(hook.block) for hook in hooks if hook.is_called}
    uncalled = [hook for hook in hooks if plain_class(hook.block) not in called]
    for hook in uncalled:
        if trees.leaves(hook.block.trainable_parameters()):
            advice.warn_once(
                "uncalled blocks",
                f"remat_policy has no effect on the blocks in "
                f"{hook.path.rpartition('.')[0] or 'the model'}: the loss calls none of them as "
                "block(x). If it uses them through another method, wrap that method in remat.",
            )


def check_policy(model: nn.Module, policy: Policy, advice: Advice) -> None:
    """Raise or warn if ``policy`` cannot act on the blocks of ``model``."""
    require_policy(policy)
    if blocks := blocks_by_path(model, ScannedModule).values():
        require_matches(policy, {path for block in blocks for path in submodule_paths(block)})
    elif not any(isinstance(module, ScannedModule) for module in model.modules()):
        advice.warn_once(
            "no blocks",
            "remat_policy has no effect: the model has no repeated blocks, which are callable "
            "modules of one class side by side. Single layers such as Linear do not count, since "
            "recomputing them saves nothing. Call checkpoint_inplace on the modules to recompute.",
        )


@contextmanager
def exact_stock_stacks(model: nn.Module) -> Iterator[None]:
    """Recompute the layers of MLX's stacks that have ``checkpoint=True`` exactly, for a while."""
    with ExitStack() as undo:
        for stack in model.modules():
            if isinstance(stack, _STOCK_STACKS) and stack.checkpoint:
                undo.callback(setattr, stack, "checkpoint", stack.checkpoint)
                stack.checkpoint = False
                layers = [layer for layer in stack.layers if not stream_of(layer)]
                undo.enter_context(hooked(layers, Level.RECOMPUTE, RecomputeHook(nothing_saveable)))
        yield
