"""Judging a run whose model writes its own targets: by the reward, and by its greedy answers."""

import gc
from collections.abc import Generator
from typing import TYPE_CHECKING

import numpy as np

from ..._mlx.limits import short_of_the_limit
from ...lm.sampling import Completion
from ..data import Dataset, Encoded
from ..errors import ResumableError
from ..events import Working, emit, warn
from ..fit import Inference
from ..objectives import Key
from ..objectives.rollouts import MOST_SAMPLED, Rollouts
from . import scoring

if TYPE_CHECKING:
    from ..run import Run

_EXPORTED_ROWS, _EXPORTED_TOKENS = 32, 4096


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
    answers = [[each] for each in _sample(inference, objective, split, rows, heat=0)]
    completed = objective.completed(split, rows, answers)
    texts, rewards = [each.text.strip() for each in completed], np.array([np.nan])
    try:
        rewards = objective.reward(completed).totals
    except ResumableError as error:  # It has just taken whole groups.
        warn(f"There is no greedy reward, which takes one answer for each prompt. {error}")
    pairs = zip(texts, questions(objective, split), strict=True)
    matches = [text == expected for text, (_, expected) in pairs if expected]
    greedy = None if np.isnan(rewards).all() else float(np.nanmean(rewards))
    known = {name: None if np.isnan(value) else value for name, value in means.items()}
    share = sum(matches) / len(matches) if matches else None
    marks = (" [...]" * (c.tokens[-1] not in objective.tokenizer.eos_token_ids) for c in completed)
    shown = [text + mark for text, mark in zip(texts, marks, strict=True)]
    return {"loss": None, **known, "greedy_reward": greedy, "exact_match": share}, shown


def with_completions(run: "Run", objective: Rollouts, split: str) -> Dataset:
    """Give as many prompts as an export needs, each with a completion of the run's as targets."""
    given, sequences, size = objective.prompts[split], [], 0
    rows = np.random.RandomState(0).permutation(len(given))[:_EXPORTED_ROWS].tolist()
    sampled = _sample(scoring.fitted(run, objective, split), objective, split, rows, heat=1)
    for row, completion in zip(rows, sampled, strict=True):
        tokens = given.tokens(row) + completion.tokens
        mask = bytearray(b"\1" * len(completion.tokens)).rjust(len(tokens), b"\0")
        sequences.append([Encoded(tokens, mask)])
        if (size := size + len(tokens)) >= _EXPORTED_TOKENS:
            break
    sampled.close()
    gc.collect()  # The model must be gone.
    return Dataset(sequences, run.config.max_seq_length)


def _sample(
    inference: Inference, objective: Rollouts, split: str, rows: list[int], heat: float
) -> Generator[Completion, None, None]:
    for start in range(0, len(rows), MOST_SAMPLED):
        emit(Working("Generating", start, len(rows)))
        some, key = rows[start : start + MOST_SAMPLED], Key(split, 0)
        with short_of_the_limit():
            groups = objective.sample(inference.model, inference.loss, some, key, 1, heat)
        yield from (completion for (completion,) in groups)
