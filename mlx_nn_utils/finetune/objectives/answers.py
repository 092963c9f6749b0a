"""The log-probabilities of answers. What the answers of a row have in common runs only once."""

from typing import Any

import mlx.core as mx
import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...distributed.agreement import gather
from ...lm.groups import Sharing
from ...lm.losses import NextTokenLoss
from ..events import warn

Padded = tuple[Any, Any]
"""The tokens and the mask of all ranks' rows, in NumPy, of the shape ``(rows, answers, width)``."""

_PARTS = 4
"""A batch shares a whole number of such parts of its width, so that there are few shapes."""


class AnswerScorer:
    """Scores rows of ``answers`` sequences each. Until :meth:`verify`, it shares nothing."""

    def __init__(self, answers: int) -> None:
        self._sharing, self._is_due = Sharing(), answers > 1

    def verify(self, model: Any) -> None:
        """Find out once whether the model can share a prompt."""
        if self._is_due:
            self._sharing, self._is_due = Sharing.of(model, warn), False

    def arguments(self, padded: Padded) -> tuple[mx.array, mx.array]:
        """Give this rank's tokens, and the mask of those after the shared ones."""
        tokens, mask = padded
        return own_part(tokens), own_part(mask[..., _shared_length(tokens, mask) :])

    def log_probs(
        self, loss: NextTokenLoss, model: Any, tokens: mx.array, mask: mx.array
    ) -> mx.array:
        """Give the sum over each answer's targets."""
        return self._sharing.log_probs(loss, model, tokens, mask.shape[2], mask).sum(-1)

    @short_of_the_limit()
    def on_all_ranks(self, loss: NextTokenLoss, model: Any, padded: Padded, at_once: int) -> Any:
        """Give each rank the log-probabilities of all rows, taken ``at_once`` at a time."""
        (tokens, mask), world = self.arguments(padded), mx.distributed.init()
        size, parts = -(-at_once // world.size()), []
        for i in range(0, len(tokens), size):
            parts.append(self.log_probs(loss, model, tokens[i : i + size], mask[i : i + size]))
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


def _shared_length(tokens: Any, mask: Any) -> int:
    """Count the tokens before which no row has a target, or a difference between its answers."""
    is_own = (mask | (tokens != tokens[:, :1])).any((0, 1))
    part = max(tokens.shape[2] // _PARTS, 1)
    return max(int(is_own.argmax()) // part * part, 1)
