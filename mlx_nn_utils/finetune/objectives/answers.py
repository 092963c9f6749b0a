"""The log-probabilities of answers. What the answers of a row have in common runs only once."""

from typing import Any

import mlx.core as mx
import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...distributed.agreement import gather
from ...lm.losses import NextTokenLoss
from ...lm.prefixes.frozen import Prefix
from .prefixes import SharedPrefixes

Padded = tuple[Any, Any, Prefix | None]
"""The tokens and the mask of all ranks' rows, of the shape ``(rows, answers, width)`` in NumPy, and
their prefix."""

_PARTS = 4
"""Answers share whole such parts of what follows the prefix, so that there are few shapes."""


class AnswerScorer:
    """Scores rows of one or two answers, which share their prompt and the batch's prefix."""

    def __init__(self, prefixes: SharedPrefixes) -> None:
        self._prefixes = prefixes

    def arguments(self, padded: Padded) -> tuple[mx.array, mx.array, Prefix | None]:
        """Give this rank's tokens, the mask of those after the shared ones, and their prefix."""
        tokens, mask, prefix = padded
        start = _shared_length(tokens, mask, prefix.length if prefix else 0)
        return own_part(tokens), own_part(mask[..., start:]), prefix

    def log_probs(
        self, loss: NextTokenLoss, model: Any, tokens: mx.array, mask: mx.array, prefix: Any
    ) -> mx.array:
        """Give the sum over each answer's targets."""
        sharing = self._prefixes.sharing
        return sharing.log_probs(loss, model, tokens, mask.shape[2], mask, prefix).sum(-1)

    @short_of_the_limit()
    def on_all_ranks(self, loss: NextTokenLoss, model: Any, padded: Padded, at_once: int) -> Any:
        """Give each rank the log-probabilities of all rows, taken ``at_once`` at a time."""
        (tokens, mask, prefix), world = self.arguments(padded), mx.distributed.init()
        size, parts = -(-at_once // world.size()), []
        for i in range(0, len(tokens), size):
            some = slice(i, i + size)
            parts.append(self.log_probs(loss, model, tokens[some], mask[some], prefix))
            mx.eval(parts[-1])
        own = mx.concatenate(parts)
        each = gather(own.flatten(), world) if world.size() > 1 else own
        in_order = np.array(each).reshape(-1, *own.shape).swapaxes(0, 1)
        return in_order.reshape(-1, own.shape[1])[: len(padded[0])]


def own_part(rows: Any) -> mx.array:
    """Deal rows to the ranks in turn, and give this rank's, filled up with 0 to the most of any."""
    world = mx.distributed.init()
    filling = np.zeros((-len(rows) % world.size(), *rows.shape[1:]), rows.dtype)
    return mx.array(np.concatenate([rows, filling])[world.rank() :: world.size()])


def _shared_length(tokens: Any, mask: Any, prefix: int) -> int:
    """Count the tokens before which no row has a target, or a difference between its answers."""
    is_own = (mask | (tokens != tokens[:, :1])).any((0, 1))
    part = max((tokens.shape[2] - prefix) // _PARTS, 1)
    return prefix + max((int(is_own.argmax()) - prefix) // part * part, 1)
