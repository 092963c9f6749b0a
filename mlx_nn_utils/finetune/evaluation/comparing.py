"""Did it learn? The base model beside the tuned one."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np

from ..data import Source
from ..errors import Error
from ..events import warn
from ..objectives import Objective, Rollouts, make_objective
from . import rewarding, scoring
from .generating import generate

if TYPE_CHECKING:
    from ..run import Run

_LEAST_SHOWN, _SPARE_TOKENS = 48, 8
"""The tokens of a sample's answer; and those by which a right answer may be longer."""


class Evaluation(TypedDict):
    """What :meth:`Run.evaluate` gives. For plain text, ``exact_match`` is None."""

    split: str
    rows: int
    base: dict[str, float | None]
    tuned: dict[str, float | None]
    samples: list[dict[str, str]]


class _Question(NamedTuple):
    """A prompt, its last reply, and the tokens after which an answer is given up."""

    prompt: list[int]
    expected: str
    limit: int
    is_sample: bool


def compare(run: "Run", split: str, sources: list[Source], samples: int) -> Evaluation:
    """Score both models on all rows of ``sources``, and have both answer them."""
    if not isinstance(samples, int) or samples < 0:
        raise Error(f"--samples cannot be {samples!r}: it must be a whole number of at least 0.")
    whole = {"mlx_lm_batches": False, "val_batches": -1, "test_batches": -1}
    objective = make_objective(run.config.model_copy(update=whole), {split: sources}, run.date)
    if not len(objective.sets[split]):
        raise Error(f"{sources[0].name} has no rows. Pass --data with a file of held-out rows.")
    objective.try_out()
    questions = _questions(objective, split, sources, samples)
    scoring.prepare(run, objective, split)
    base, base_answers = _judge(run.with_weights(None), objective, split, questions)
    tuned, tuned_answers = _judge(run, objective, split, questions)
    decode = objective.tokenizer.decode
    shown = [
        {"prompt": decode(q.prompt), "expected": q.expected, "base": before, "tuned": after}
        for q, before, after in zip(questions, base_answers, tuned_answers, strict=True)
        if q.is_sample
    ]
    rows = len(objective.sets[split])
    return {"split": split, "rows": rows, "base": base, "tuned": tuned, "samples": shown}


def _questions(
    objective: Objective, split: str, sources: list[Source], samples: int
) -> list[_Question]:
    """Part each row at its last reply. A truncated one is left out, and one labelled bad."""
    if isinstance(objective, Rollouts):
        asked = rewarding.questions(objective, split)
        chosen = _spread(len(asked), samples)
        return [_Question(*each, 0, number in chosen) for number, each in enumerate(asked)]
    if not objective.sets[split].has_replies:
        return []
    rows: list[int] = []
    with suppress(Error):  # No last reply is within the limit.
        last = objective.last_replies(split, sources)
        rows = np.flatnonzero(~last.cut & last.is_good).tolist()
    if others := objective.sets[split].is_good.sum() - len(rows):
        warn(f"{others:,} rows have no whole reply within --max-seq-length, and are not answered.")
    shown = _spread(len(rows), samples)
    questions = []
    for number, (tokens, mask) in enumerate(map(last.sequence, rows)):
        start = int(mask.argmax())
        count, is_sample = len(tokens) - start, number in shown
        limit = max(2 * count, _LEAST_SHOWN) if is_sample else count + _SPARE_TOKENS
        expected = _text(objective.tokenizer, tokens[start:].tolist())
        questions.append(_Question(tokens[:start].tolist(), expected, limit, is_sample))
    return questions


def _spread(count: int, samples: int) -> set[float]:
    return set(np.linspace(0, count - 1, min(samples, count)).round())


def _judge(
    run: "Run", objective: Objective, split: str, questions: list[_Question]
) -> tuple[dict[str, float | None], list[str]]:
    """Give one model's scores and answers."""
    if isinstance(objective, Rollouts):
        return rewarding.judge(run, objective, split)
    tokenizer, longest = objective.tokenizer, [len(q.prompt) + q.limit for q in questions]
    inference = scoring.fitted(run, objective, split, max(longest, default=0))
    scores: dict[str, float | None] = {**scoring.measure(inference, objective, split)}
    if not questions:
        return scores | {"exact_match": None}, []

    def is_done(number: int, answer: list[int]) -> bool:
        _, expected, limit, is_sample = questions[number]
        # The bytes of one character may be several tokens.
        is_wrong = not expected.startswith(_text(tokenizer, answer).rstrip("\ufffd"))
        return len(answer) >= limit or (is_wrong and not is_sample)

    stops = set(tokenizer.eos_token_ids)
    answers = generate(inference, [q.prompt for q in questions], stops, is_done)
    texts = [_text(tokenizer, each) + " [...]" * (each[-1] not in stops) for each in answers]
    right = sum(text == q.expected for text, q in zip(texts, questions, strict=True))
    return scores | {"exact_match": right / len(questions)}, texts


def _text(tokenizer: Any, tokens: list[int]) -> str:
    words = [token for token in tokens if token not in tokenizer.eos_token_ids]
    return str(tokenizer.decode(words, skip_special_tokens=True)).strip()
