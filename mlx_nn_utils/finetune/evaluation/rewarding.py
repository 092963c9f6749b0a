"""Judging a run whose model writes its own targets: by the reward, and by its greedy answers."""

from typing import TYPE_CHECKING

import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...lm.sampling import Completion
from ..data import Dataset, Encoded
from ..events import Working, emit
from ..fit import Inference
from ..objectives import Key
from ..objectives.rollouts import Rollouts
from . import scoring

if TYPE_CHECKING:
    from ..run import Run

_MOST_EXPORTED_ROWS = 32


def questions(objective: Rollouts, split: str) -> list[tuple[list[int], str]]:
    """Give each prompt, with its column ``answer`` as text, which is empty if it has none."""
    rows = objective.prompts[split]
    answers = (each.get("answer") for each in rows.columns)
    return [(rows.tokens(i), "" if x is None else str(x).strip()) for i, x in enumerate(answers)]


def judge(run: "Run", objective: Rollouts, split: str) -> tuple[dict[str, float | None], list[str]]:
    """Give one model's scores, and its greedy answer to each prompt."""
    inference = scoring.fitted(run, objective, split)
    means = scoring.measure(inference, objective, split)
    rows = list(range(len(objective.sets[split])))
    completed, scores = objective.reward(split, rows, _sample(inference, objective, split, rows, 0))
    texts, rewards = [each.text.strip() for each in completed], scores.totals
    pairs = zip(texts, questions(objective, split), strict=True)
    matches = [text == expected for text, (_, expected) in pairs if expected]
    greedy = None if np.isnan(rewards).all() else float(np.nanmean(rewards))
    known = {name: None if np.isnan(value) else value for name, value in means.items()}
    share = sum(matches) / len(matches) if matches else None
    marks = (" [...]" * (c.tokens[-1] not in objective.tokenizer.eos_token_ids) for c in completed)
    shown = [text + mark for text, mark in zip(texts, marks, strict=True)]
    return {"loss": None, **known, "greedy_reward": greedy, "exact_match": share}, shown


def with_completions(run: "Run", objective: Rollouts, split: str) -> Dataset:
    """Give some prompts of a split, each with one of the run's own completions as its targets."""
    given = objective.prompts[split]
    rows = np.random.RandomState(0).permutation(len(given))[:_MOST_EXPORTED_ROWS].tolist()
    inference = scoring.fitted(run, objective, split)
    sampled = _sample(inference, objective, split, rows, run.config.temperature)
    pairs = ((given.tokens(row), each.tokens) for row, (each,) in zip(rows, sampled, strict=True))
    sequences = ([Encoded(a + b, bytearray(len(a)) + b"\1" * len(b))] for a, b in pairs)
    return Dataset(sequences, run.config.max_seq_length)


@short_of_the_limit()
def _sample(
    inference: Inference, objective: Rollouts, split: str, rows: list[int], temperature: float
) -> list[list[Completion]]:
    sampled, size = list[list[Completion]](), inference.generating
    for start in range(0, len(rows), size):
        emit(Working("Generating", start, len(rows)))
        some, key = rows[start : start + size], Key(split, 0)
        sampled += objective.sample(inference.model, inference.loss, some, key, 1, temperature)
    return sampled
