"""The preference losses. Each takes the scores of a chosen and a rejected answer, and the beta."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

_SIMPO_MARGIN = 0.5
_ALMOST_CERTAIN = -1e-6
"""A log-probability in float32 is rounded by about so much. At 0, the odds would be infinite."""


class PreferenceLoss(NamedTuple):
    """How answers are scored, and the loss of each row. A reward is the beta times a score.

    Attributes:
        has_reference: If true, a score is an answer's log-probability less that under the model
            that the run started from. If false, it is the mean log-probability of its tokens.
        imitates: Whether the chosen answer is also learnt as in supervised fine-tuning.
    """

    of_scores: Callable[[mx.array, mx.array, float], mx.array]
    has_reference: bool
    imitates: bool = False


def _dpo(chosen: mx.array, rejected: mx.array, beta: float) -> mx.array:
    return _neg_log_sigmoid(beta * chosen - beta * rejected)


def _orpo(chosen: mx.array, rejected: mx.array, beta: float) -> mx.array:
    return beta * _neg_log_sigmoid(_log_odds(chosen) - _log_odds(rejected)) - chosen


def _simpo(chosen: mx.array, rejected: mx.array, beta: float) -> mx.array:
    return _neg_log_sigmoid(beta * (chosen - rejected) - _SIMPO_MARGIN)


def _kto(chosen: mx.array, rejected: mx.array, beta: float) -> mx.array:
    """A row has only one of the two answers. The estimate of the KL stands in for the other."""
    return mx.sigmoid(beta * (rejected - chosen))


def _neg_log_sigmoid(x: mx.array) -> mx.array:
    return mx.logaddexp(-x, 0)


def _log_odds(log_prob: mx.array) -> mx.array:
    return log_prob - mx.log(-mx.expm1(mx.minimum(log_prob, _ALMOST_CERTAIN)))


LOSSES = {
    "dpo": PreferenceLoss(_dpo, has_reference=True),
    "orpo": PreferenceLoss(_orpo, has_reference=False, imitates=True),
    "simpo": PreferenceLoss(_simpo, has_reference=False),
    "kto": PreferenceLoss(_kto, has_reference=True),
}
