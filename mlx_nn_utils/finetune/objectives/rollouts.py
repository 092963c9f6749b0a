"""Sampling a group of completions for each prompt, rewarding them, and adding that up."""

import datetime
import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from numpy.typing import NDArray

from ..._mlx.limits import short_of_the_limit
from ...lm.losses import NextTokenLoss
from ...lm.sampling import Completion, Sampler, Seed
from ..config import Config
from ..data import Dataset, Indices, Rendered, Row, Source, Sources
from ..data.prompts import PromptReader, Prompts
from ..errors import Error
from ..events import Working, emit
from ..ranks import raising_together
from ..rewards import Completed, Progress, Rewards, Scores
from .base import Criterion, Key, Objective
from .tally import Tally

_EPSILON = 1e-4
_MADE_UP = "The answer is 42"
_MOST_SAMPLES = 8

MOST_SAMPLED = 8
"""The completions that are sampled side by side, so that larger groups take no more memory."""


class Passes(NamedTuple):
    """How the budget has divided the work.

    Attributes:
        sampled: The completions that are sampled side by side.
        prefill: The tokens of a prompt that go through the model at once, before sampling.
        scored: The completions that go forward and backward at once.
        is_streamed: Whether those are whole rows, which the blocks take in slices.
    """

    sampled: int
    prefill: int
    scored: int = 1
    is_streamed: bool = False


class Group(NamedTuple):
    """A prompt's ids, its completions, and by how much each has beaten the others."""

    prompt: list[int]
    completions: list[Completion]
    advantages: NDArray[np.float64]


class Rollouts(Objective):
    """An objective whose targets the model writes itself.

    Attributes:
        passes: Whoever fits the model into the budget sets it.
        since_report: What the training batches have shown.
    """

    criterion = Criterion("reward", is_higher_better=True)
    passes: Passes

    def __init__(self, config: Config, sources: Sources, tokenizer: Any, date: datetime.date):
        self._reader = PromptReader(tokenizer, date, config.max_seq_length)
        self.prompts: dict[str, Prompts] = {}
        self.since_report = Tally()
        super().__init__(config, sources, tokenizer, date)

    def encode(self, row: Row) -> Sequence[Rendered]:
        return [self._reader.render(row)]

    def try_out(self) -> None:
        texts = [f"{_MADE_UP}{'0' * i}." for i in range(self._config.num_generations)]
        made_up = [(text, self.tokenizer.encode(text, add_special_tokens=False)) for text in texts]
        with raising_together():
            for split, rows in self.prompts.items():
                if given := list(zip(rows.prompts, rows.columns, strict=True)):
                    group = [Completed(*given[0], *each) for each in made_up]
                    each_row = [Completed(*row, *made_up[0]) for row in given]
                    self._rewards.try_out(split, group, each_row)

    def sizes(self, *splits: str) -> tuple[int, int]:
        """Give the tokens of the longest prompt, and the most that a completion may have."""
        lengths = np.concatenate([self.sets[split].lengths for split in splits]) - 1
        return int(lengths.max()), self._limit(int(lengths.min()))

    def longest(self, *splits: str) -> int:
        return min(sum(self.sizes(*splits)), self._config.max_seq_length)

    def held_bytes(self, model: Any) -> int:
        """Count the memory that it holds throughout a run."""
        return 0

    def describe_batches(self) -> str:
        count, limit = self._config.num_generations, self._config.max_completion_length
        return f"Each prompt gets {count} completions of up to {limit} tokens."

    def report(self) -> tuple[dict[str, float], list[dict[str, Any]]]:
        tally, self.since_report = self.since_report, Tally()
        return tally.means(), tally.samples

    @short_of_the_limit()
    def measure(self, model: Any, loss: NextTokenLoss, split: str) -> dict[str, float]:
        """Give the means over completions that are drawn with the same random numbers each time."""
        passes, tally = self.held_out(split), Tally()
        for number, rows in enumerate(passes):
            emit(Working(f"Sampling for the {split} rows", number, len(passes)))
            tally += self.roll_out(model, loss, rows, Key(split, 0))[1]
        if math.isnan(tally.mean("reward")):
            raise Error(f"The reward functions gave None for all completions of the {split} rows.")
        return tally.means()

    def roll_out(
        self, model: Any, loss: NextTokenLoss, rows: Indices, key: Key
    ) -> tuple[list[Group], Tally]:
        """Sample and reward this rank's rows. Give their groups, and the tally of all ranks."""
        config, own = self._config, rows[self._world.rank() :: self._world.size()].tolist()
        groups, tally = list[Group](), Tally()
        with raising_together():
            sampled = self.sample(model, loss, own, key, config.num_generations, config.temperature)
            if own:
                groups = self._judged(key.split, own, sampled, tally)
        if key.split == "train":
            self.remembered["updates"] = key.number + 1
        return groups, tally.of_all_ranks()

    def sample(
        self, model: Any, loss: NextTokenLoss, rows: list[int], key: Key, count: int, heat: float
    ) -> list[list[Completion]]:
        """Give ``count`` completions for each row, at the temperature ``heat``."""
        prompts, passes = [self.prompts[key.split].tokens(row) for row in rows], self.passes
        at_once = min(passes.sampled, MOST_SAMPLED)
        stops, loss = self.tokenizer.eos_token_ids, replace(loss, temperature=heat)
        sampler = Sampler(loss, make_prompt_cache, stops, at_once, passes.prefill)
        seeds = [self._seeds(key, row, count) for row in rows]
        sampled = sampler(model, prompts, seeds, [self._limit(len(each)) for each in prompts])
        if not all(math.isfinite(sum(c.log_probs)) for group in sampled for c in group):
            raise Error(
                "The model's logits are not finite. The weights have diverged, or overflow in "
                "float16. Train with a lower --learning-rate, or pass --dtype float32."
            )
        return sampled

    def completed(
        self, split: str, rows: list[int], sampled: list[list[Completion]]
    ) -> list[Completed]:
        """Give all completions as text, one row's after the other's."""
        given, decode = self.prompts[split], self.tokenizer.decode
        stops = self.tokenizer.eos_token_ids
        return [
            Completed(given.prompts[row], given.columns[row], text, each.tokens)
            for row, group in zip(rows, sampled, strict=True)
            for each in group
            for text in [
                decode([t for t in each.tokens if t not in stops], skip_special_tokens=True)
            ]
        ]

    def reward(self, completed: list[Completed]) -> Scores:
        """Call the reward functions."""
        return self._rewards(completed, self._progress)

    @property
    def _progress(self) -> Progress:
        if "train" not in self.sets:
            return Progress()
        done, size = self.remembered.get("updates", 0), self._config.grad_accumulation_steps
        return Progress(done, -(-self.iterations // size), done / self.updates_per_epoch)

    @cached_property
    def _rewards(self) -> Rewards:
        """They are loaded only when they are needed, which for an export they are not."""
        return Rewards(self._config)

    def _judged(
        self, split: str, rows: list[int], sampled: list[list[Completion]], tally: Tally
    ) -> list[Group]:
        scores = self.reward(completed := self.completed(split, rows, sampled))
        advantages = np.stack(list(map(_advantages, scores.totals.reshape(len(rows), -1))))
        tally.add_each("reward", scores.totals)
        for name, values in zip(self._rewards.names, scores.each.T, strict=True):
            tally.add_each(f"reward_{name}", values)
        tally.add_each("frac_reward_zero_std", ~advantages.any(1))
        tally.add_each("completion_length", [len(each.tokens) for each in completed])
        stops = self.tokenizer.eos_token_ids
        tally.add_each("clipped_ratio", [each.tokens[-1] not in stops for each in completed])
        for name, value in scores.metrics:
            tally.add_each(f"logged_{name}", value)
        size = advantages.shape[1]
        first = int(advantages.any(1).argmax()) * size  # A group with a signal shows more.
        for i in range(first, first + min(size, _MOST_SAMPLES)):
            sample = {"prompt": completed[i].prompt, "completion": completed[i].text}
            sample |= {"reward": scores.totals[i], "advantage": advantages.flat[i]}
            sample["rewards"] = dict(zip(self._rewards.names, scores.each[i], strict=True))
            extras = {name: x[i] for name, x in scores.extras.items() if len(x) == len(completed)}
            text = json.dumps(extras | sample, default=str, skipkeys=True)
            tally.samples.append(json.loads(text, parse_constant=lambda _: None))
        prompts = map(self.prompts[split].tokens, rows)
        return list(map(Group, prompts, sampled, advantages))

    def _seeds(self, key: Key, row: int, count: int) -> list[Seed]:
        entropy = self._config.seed, int(key.split == "train"), key.number, row
        words = np.random.SeedSequence(entropy).generate_state(2 * count).tolist()
        return list(zip(words[::2], words[1::2], strict=True))

    def _limit(self, prompt: int) -> int:
        return min(self._config.max_completion_length, self._config.max_seq_length - prompt)

    def _read(self, split: str, sources: list[Source]) -> Dataset:
        self.prompts[split] = self._reader.read(split, sources)
        return self.prompts[split]


def _advantages(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """A completion without a reward has none. Sums that differ only by rounding are alike."""
    known = rewards[~np.isnan(rewards)]
    if not known.size or np.ptp(known) <= 1e-12 * np.abs(known).max():
        return np.zeros(len(rewards))
    scaled: NDArray[np.float64] = (rewards - known.mean()) / (known.std(ddof=1) + _EPSILON)
    return np.nan_to_num(scaled)
