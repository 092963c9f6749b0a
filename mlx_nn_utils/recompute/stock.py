"""Noticing where MLX's own checkpointing gives wrong gradients or statistics.

It runs its function again in the backward pass, and winds nothing back. So dropout draws another
mask there, and BatchNorm counts the batch twice. Both show as writes after the forward pass.
"""

from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.nn.utils import checkpoint

from .._mlx.handles import alias, node_id, random_key
from ..state.snapshot import snapshot_of_call

_STOCK = (mx.checkpoint, checkpoint.__code__, *checkpoint.__code__.co_consts)


class AfterForward:
    """The random key and the batch statistics of ``modules``, as a forward pass left them."""

    def __init__(self, modules: list[nn.Module]) -> None:
        norms = [m for m in modules if isinstance(m, nn.BatchNorm) and "running_mean" in m]
        self._key = alias(random_key())
        self._means = [(norm, alias(norm["running_mean"])) for norm in norms]

    def require_unchanged(self, who: str, *call: Any) -> None:
        """Raise if the backward pass of ``call``, a function and its arguments, wrote to them."""
        if any(node_id(norm["running_mean"]) != node_id(mean) for norm, mean in self._means):
            fault = "updates a BatchNorm's statistics a second time"
        elif node_id(random_key()) != node_id(self._key) and not _may_draw_on_purpose(call):
            fault = "draws other random numbers, as for dropout, so the gradients would be wrong"
        else:
            return
        raise ValueError(
            f"{who} The loss uses MLX's own checkpointing (mx.checkpoint, nn.utils.checkpoint or "
            f"mlx-lm's grad_checkpoint), whose recomputation {fault}. Use checkpoint_inplace, "
            "remat or remat_policy in its place."
        )


def _may_draw_on_purpose(call: tuple[Any, ...]) -> bool:
    """A gradient rule of the user's may add noise."""
    reads = snapshot_of_call(*call)
    met = set(map(id, reads.met))
    has_rule = id(mx.custom_function) in met or mx.custom_function in map(type, reads.objects)
    return has_rule and met.isdisjoint(map(id, _STOCK))
