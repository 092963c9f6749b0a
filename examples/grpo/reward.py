"""The reward of the GRPO example: 1 for the right digit, and nothing else in the reply."""

from typing import Any


def right_digit(completions: list[Any], answer: list[int], **kwargs: Any) -> list[float]:
    """Each completion is a list of one message, since the prompts are messages."""
    texts = [completion[0]["content"].strip() for completion in completions]
    return [float(text == str(right)) for text, right in zip(texts, answer, strict=True)]
