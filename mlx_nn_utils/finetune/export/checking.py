"""Measuring how much of the training a merged model has kept.

The share is 1 - KL(tuned, merged) / KL(tuned, base), over the targets of some rows. One model is in
memory at a time, so of each prediction only the tuned model's likeliest tokens are kept apart.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import numpy.typing as npt

from ...lm.head import Cut, NoCut, find_cut
from ..errors import Error
from .layers import split_into_blocks
from .rows import MergeRows, batched
from .storage import floats, spans
from .walking import evaluate, in_float32, read, walk

_LIKELIEST, _MOST_TARGETS, _MOST_LOGITS = 1024, 1024, 2**22
_STAND_IN_TARGETS = 32
"""Stand-ins are mostly beside the task, so only the tokens that training changed most count."""
_NOISE = 1e-8
"""A divergence that the rounding of float32 can explain."""

Doubles = npt.NDArray[np.float64]


@dataclass(frozen=True)
class Score:
    """The share of the training that a model has kept, and its mean loss on the targets."""

    kept: float
    loss: float


class Check:
    """Compares models with the tuned one. Each comes from a function that loads it lazily."""

    def __init__(
        self,
        rows: MergeRows,
        tuned: Callable[[], nn.Module],
        base: Callable[[], nn.Module],
        budget: int,
    ) -> None:
        self._logits_at_once = min(_MOST_LOGITS, budget // 64)
        batches = batched(rows.check)
        self._batches = [tokens[:, :-1] for tokens, _ in batches]
        places = [np.flatnonzero(mask[:, 1:]) for _, mask in batches]
        step = -(-sum(map(len, places)) // _MOST_TARGETS)
        self._places = [mx.array(each[::step]) for each in places]
        targets = [
            tokens[:, 1:].flatten()[chosen]
            for (tokens, _), chosen in zip(batches, self._places, strict=True)
        ]
        self._targets, self._cut = mx.concatenate(targets), _cut_of(base())
        self._likeliest: list[mx.array] = []
        self._tuned, self.tuned_loss = self._predict(tuned(), "Running the tuned model")
        if not np.isfinite(self.tuned_loss):
            raise Error(
                "The tuned model's loss is not finite, so there is nothing to export. Export an "
                "earlier checkpoint, or train again with a lower --learning-rate."
            )
        untrained, self.base_loss = self._predict(base(), "Running the base model")
        moved = self._divergence(untrained)
        self._counted = np.argsort(-moved)[: None if rows.source else _STAND_IN_TARGETS]
        self._moved = max(moved[self._counted].mean(), _NOISE)

    def score(self, model: nn.Module) -> Score:
        """Run the rows through ``model``, which is used up."""
        predictions, loss = self._predict(model, "Checking the merge")
        lost = self._divergence(predictions)[self._counted].mean()
        return Score(float(np.nan_to_num(1 - lost / self._moved).clip(0, 1)), loss)

    def _divergence(self, predictions: Doubles) -> Doubles:
        each: Doubles = (np.exp(self._tuned) * (self._tuned - predictions)).sum(-1)
        return each

    def _predict(self, model: nn.Module, task: str) -> tuple[Doubles, float]:
        """Give the log-probabilities of the likeliest tokens and of all others, and the loss."""
        states: list[mx.array] = []
        for _ in walk(model, task, partial(self._cut.trunk, model), self._batches, results=states):
            pass
        for index, places in enumerate(self._places):
            states[index] = states[index].flatten(0, 1)[places]
            evaluate(states[index])
        hidden, parts, losses = mx.concatenate(states), [], []
        step = max(self._logits_at_once // (self._cut.vocabulary or hidden.shape[-1]), 1)
        for index, span in enumerate(spans(len(hidden), step)):
            evaluate(logits := self._cut.head(model, hidden[span]))
            losses.append(floats(nn.losses.cross_entropy(logits, self._targets[span])))
            if index == len(self._likeliest):
                count = min(_LIKELIEST, logits.shape[-1] - 1)
                order = mx.argpartition(-logits, count, axis=-1)
                self._likeliest.append(mx.contiguous(order[:, :count]))
            parts.append(_coarsened(logits, self._likeliest[index]))
        return np.concatenate(parts), float(np.concatenate(losses).mean())


def _coarsened(logits: mx.array, tokens: mx.array) -> Doubles:
    others = mx.put_along_axis(logits, tokens, mx.array(-mx.inf), -1).logsumexp(-1, keepdims=True)
    kept = floats(mx.concatenate([mx.take_along_axis(logits, tokens, -1), others], -1))
    wide = np.maximum(kept.astype(np.float64), -1e30)  # A family may rule tokens out with -inf.
    wide -= wide.max(-1, keepdims=True)
    normalized: Doubles = wide - np.log(np.exp(wide).sum(-1, keepdims=True))
    return normalized


def _cut_of(model: nn.Module) -> Cut:
    read(split_into_blocks(model)[-1].arrays)
    in_float32(model)
    try:
        return find_cut(model, "[export]")
    except ValueError:
        return NoCut.of(model, "[export]")
