"""Greedy answers to many prompts, in batches."""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import mlx.core as mx
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import make_prompt_cache

from ..._mlx.limits import short_of_the_limit
from ..events import Working, emit
from ..fit import Inference

_LEAST_PREFILL = 32
"""Rather than cut prompts finer than this, fewer go through the model side by side."""

IsDone = Callable[[int, list[int]], bool]
"""Tells, from a prompt's number and its answer so far, whether the rest is of no interest."""


@short_of_the_limit()
def generate(
    inference: Inference, prompts: list[list[int]], stops: set[int], is_done: IsDone
) -> list[list[int]]:
    """Give the tokens of each answer, with the one of ``stops`` that ended it, if one did."""
    answers: list[list[int]] = [[] for _ in prompts]
    finished = 0

    def take(number: int, token: int) -> bool:
        nonlocal finished
        answers[number].append(token)
        if has_ended := token in stops or is_done(number, answers[number]):
            finished += 1
            emit(Working("Generating", finished, len(prompts)))
        return has_ended

    can_batch = all(hasattr(cache, "merge") for cache in make_prompt_cache(inference.model))
    emit(Working("Generating", 0, len(prompts)))
    (_in_batches if can_batch else _one_by_one)(inference, prompts, take)
    return answers


def _in_batches(
    inference: Inference, prompts: list[list[int]], take: Callable[[int, int], bool]
) -> None:
    side_by_side = max(min(inference.generating, inference.prefill // _LEAST_PREFILL), 1)
    generator = BatchGenerator(
        inference.model,
        max_tokens=2**31,
        completion_batch_size=inference.generating,
        prefill_batch_size=side_by_side,
        prefill_step_size=inference.prefill // side_by_side,
        stream=mx.default_stream(mx.default_device()),
    )
    order = sorted(range(len(prompts)), key=lambda number: len(prompts[number]))
    with closing(generator):
        numbers = dict(zip(generator.insert([prompts[i] for i in order]), order, strict=True))
        while responses := generator.next_generated():
            generator.remove(
                [each.uid for each in responses if take(numbers[each.uid], each.token)]
            )


def _one_by_one(
    inference: Inference, prompts: list[list[int]], take: Callable[[int, int], bool]
) -> None:
    for number, prompt in enumerate(prompts):
        steps: Iterator[Any] = generate_step(
            mx.array(prompt), inference.model, max_tokens=-1, prefill_step_size=inference.prefill
        )
        while not take(number, next(steps)[0]):
            pass
