"""The rewards that compare a completion with the column ``answer``. A row without one gets None."""

import re
from decimal import Decimal
from typing import Any

_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)")


def exact(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Give 1 if the completion is the answer, apart from white space around them."""
    pairs = zip(map(_text, completions), map(answer_text, answer), strict=True)
    return [None if right is None else float(text.strip() == right) for text, right in pairs]


def number(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """Give 1 if the last number in the completion is the last one in the answer."""
    pairs = zip(map(_text, completions), map(_answer_number, answer), strict=True)
    return [None if right is None else float(_last_number(text) == right) for text, right in pairs]


BUILT_IN = {"exact": exact, "number": number}


def answer_text(answer: Any) -> str | None:
    """Give an answer as a completion would have it."""
    if isinstance(answer, (list, dict)):
        raise TypeError(f"the answer {answer!r:.80} is no text or number")
    return None if answer is None else str(answer).strip() or None


def _answer_number(answer: Any) -> Decimal | None:
    if (text := answer_text(answer)) is None:
        return None
    found = Decimal(text) if isinstance(answer, float) else _last_number(text)
    if found is None:
        raise ValueError(f"the answer {answer!r:.80} holds no number")
    return found


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(found[-1].replace(",", "")) if found else None


def _text(completion: Any) -> str:
    return str(completion if isinstance(completion, str) else completion[-1]["content"])
