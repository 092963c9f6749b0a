"""Group relative policy optimization: towards the completions that beat their group's reward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from ... import trees
from ..._mlx.handles import alias
from ..._mlx.limits import short_of_the_limit
from ...lm.losses import NextTokenLoss
from ...lm.prefixes.completions import Scorer
from ...modules.parameters import swapped_parameters
from ...state.boundary import Opaque
from ...training.step import StepResult
from ..data import Indices
from ..errors import Error
from ..events import warn
from .base import Arguments, Key
from .rollouts import Group, Rollouts
from .tally import Tally

_LONG_SILENCE = 10
"""The updates after which a reward that has never differed is worth a warning."""
_CURE = (
    "Check the reward function. If the model never earns a reward, raise --max-completion-length, "
    "reward partial answers, or fine-tune it first."
)


@dataclass(frozen=True)
class Lesson(Opaque):
    """What one group adds to an update. Completions that are alike appear once.

    Attributes:
        weight: Its part of what the update's loss is divided by.
        total: Its loss before that division.
        slopes: What each completion's log-probabilities are multiplied by.
        penalties: What the KL of each completion's tokens is multiplied by.
        references: The log-probabilities under the starting model, if there is a beta.
    """

    weight: float = 0.0
    total: float = 0.0
    prompt: Sequence[int] = ()
    completions: Sequence[list[int]] = ()
    slopes: Sequence[float] = ()
    penalties: Sequence[float] = ()
    references: Sequence[list[float]] = ()


class Grpo(Rollouts):
    """A batch is a list of lessons, each of which is one micro-batch of the step.

    Each batch is sampled by the weights that it trains, so the ratio of new to old probabilities
    is 1 and is never clipped.
    """

    has_dropout = False
    _scorer: Scorer
    _start: Any = None
    """The trainable weights that the run started from, if there is a beta."""
    _tokens, _example = 0, ""

    def held_bytes(self, model: Any) -> int:
        return trees.nbytes(model.trainable_parameters()) if self._config.beta else 0

    @short_of_the_limit()
    def prepare(self, model: Any, loss: NextTokenLoss, is_start: bool) -> None:
        if self._config.beta and not is_start:
            raise Error(
                "Cannot --resume: --beta needs the model that the run started from, as the "
                "reference. Pass the same --resume-adapter-file, or start a new run."
            )
        if self._config.beta:
            self._start = trees.map_leaves(alias, model.trainable_parameters())
        passes, loss = self.passes, replace(loss, temperature=self._config.temperature)
        make_cache = None if passes.is_streamed else make_prompt_cache
        self._scorer = Scorer(loss, make_cache, passes.scored, passes.is_streamed)
        self._scorer = self._scorer.verified(model, warn)

    @short_of_the_limit()
    def batch(self, model: Any, rows: Indices, key: Key) -> Arguments:
        groups, tally = self.roll_out(model, self._scorer.loss, rows, key)
        self._tokens = round(tally.total("completion_length"))
        if tally.mean("frac_reward_zero_std") < 1:
            self.remembered["has_differed"] = True
        elif not self.remembered.get("has_differed"):
            sample = tally.samples[0]
            self._example = f" For example, {sample['completion']!r:.200} got {sample['reward']}."
            if key.number + 1 == _LONG_SILENCE:
                warn(f"So far, no two rewards of one prompt have differed.{self._example} {_CURE}")
        divergence = Tally()
        lessons = [self._lesson(model, group, divergence) for group in groups]
        self.since_report += tally + divergence.of_all_ranks()
        return (lessons or [Lesson()],)

    def loss(self, loss: NextTokenLoss, model: Any, /, *arguments: Any) -> Any:
        ((lesson,),) = arguments
        total = mx.array(lesson.total, mx.float32)
        if lesson.completions:
            term = partial(_surrogate, lesson)
            total += self._scorer.zero_with_gradient(model, lesson.prompt, lesson.completions, term)
        return total / (lesson.weight or 1), lesson.weight, {}

    def largest(self, rows: int, length: int) -> Arguments:
        return ([Lesson()] * rows,)  # No lesson has a shape. Its memory is estimated.

    def tokens_in(self, result: StepResult) -> int:
        return self._tokens

    def check_result(self) -> None:
        if not self.remembered.get("has_differed"):
            raise Error(
                "Nothing was learnt, and the reward is the cause: no completion ever had a higher "
                f"one than another of its prompt.{self._example} {_CURE}"
            )

    def _lesson(self, model: Any, group: Group, divergence: Tally) -> Lesson:
        config, lengths = self._config, np.array([len(c.tokens) for c in group.completions])
        # Each token's loss counts so much, and all together are divided by the weight.
        shares = 1 / lengths if config.loss_type == "grpo" else np.ones(len(lengths))
        weight = float((shares * lengths).sum())
        if config.loss_type == "dr_grpo":
            weight = len(lengths) * config.max_completion_length
        total = -(group.advantages * shares * lengths).sum()
        has_penalty = bool(config.beta and self.remembered.get("has_differed"))
        if config.beta and not has_penalty:  # The weights are still the reference's.
            divergence.add("kl", 0.0, lengths.sum())
        alike: dict[tuple[int, ...], list[int]] = {}
        for i, each in enumerate(group.completions):
            if has_penalty or group.advantages[i]:
                alike.setdefault(tuple(each.tokens), []).append(i)
        completions, places = list(map(list, alike)), list(alike.values())
        slopes = [-float((group.advantages * shares)[own].sum()) for own in places]
        if not has_penalty:
            return Lesson(weight, total, group.prompt, completions, slopes)
        penalties = [config.beta * float(shares[own].sum()) for own in places]
        with swapped_parameters(model, self._start):
            scores: Any = self._scorer.log_probs(model, group.prompt, completions)
        references = [each.tolist() for each in scores]
        for own, penalty, reference in zip(places, penalties, references, strict=True):
            drifts = np.subtract(reference, group.completions[own[0]].log_probs)
            kl = math.fsum(np.expm1(drifts) - drifts)
            divergence.add("kl", kl * len(own), len(reference) * len(own))
            total += penalty * kl
        return Lesson(weight, total, group.prompt, completions, slopes, penalties, references)


def _surrogate(lesson: Lesson, numbers: list[int], log_probs: mx.array) -> mx.array:
    """Give a sum with the gradient of these completions' loss."""
    terms = mx.array([lesson.slopes[i] for i in numbers]) * log_probs.sum(1)
    if lesson.references:
        width = log_probs.shape[1]
        rows = (lesson.references[i] for i in numbers)
        drifts = mx.array([row + [0.0] * (width - len(row)) for row in rows]) - log_probs
        divergences = (mx.exp(drifts) - drifts - 1).sum(1)
        terms += mx.array([lesson.penalties[i] for i in numbers]) * divergences
    return terms.sum()
