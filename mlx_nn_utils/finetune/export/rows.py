"""The few rows on which a merge is calibrated, and the others on which it is checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import mlx.core as mx
import numpy as np
import numpy.typing as npt

from ..data import Dataset
from ..model.vocabulary import require_known_tokens

if TYPE_CHECKING:
    from ..run import Run

_MOST_ROWS, _MOST_TOKENS = 32, 4096
_BATCH_TOKENS = 512
_FIRST_TOKENS, _LAST_TOKENS = 128, 384
"""A long row is cut to these, so that neither its instructions nor its last targets are lost."""

_STAND_INS = (
    ("Hello! Who are you?", "I am an assistant. I can answer questions and help you write."),
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("What is 17 plus 25?", "17 plus 25 is 42."),
    ("My order has not arrived.", "I am sorry to hear that. Could you tell me its number?"),
    ("Write a function that doubles x.", "def double(x):\n    return 2 * x"),
    ("Translate into French: good morning.", "Bonjour."),
    ("Sum up: it rained all day, so the match was put off.", "Rain delayed the match."),
    ("Why is the sky blue?", "Air scatters blue light more than it scatters red light."),
)


@dataclass(frozen=True)
class TokenRow:
    """Tokens, and for each whether it is a target."""

    tokens: npt.NDArray[Any]
    mask: npt.NDArray[np.bool_]


@dataclass(frozen=True)
class MergeRows:
    """The rows of an export.

    Attributes:
        calibration: Rows that the run was trained on; none if they are gone.
        check: Rows that are not among those.
        source: The split that they are from; None for stand-ins, where the run's rows are gone.
    """

    calibration: list[TokenRow]
    check: list[TokenRow]
    source: str | None


def choose_rows(run: "Run", model: Any, tokenizer: Any) -> MergeRows:
    """Take the run's own rows, as far as they are still there."""

    def read(split: str) -> Dataset | None:
        if dataset := run.dataset(split):
            require_known_tokens(model, tokenizer, [dataset])
        return dataset

    train = read("train")
    for split in ("valid", "test"):
        if held_out := read(split):
            return MergeRows(_some(train) if train else [], _some(held_out), split)
    if train:
        rows = _some(train, shares=2)
        return MergeRows(rows[1::2], rows[::2], "train")
    return MergeRows([], [_stand_in(tokenizer, *texts) for texts in _STAND_INS], None)


def batched(rows: list[TokenRow]) -> list[tuple[mx.array, npt.NDArray[np.bool_]]]:
    """Give tokens and masks. A short row is filled with its own tokens, which are no targets."""
    waiting, batches = sorted(rows, key=lambda row: -len(row.tokens)), []
    while waiting:
        length = len(waiting[0].tokens)
        count = max(_BATCH_TOKENS // length, 1)
        taken, waiting = waiting[:count], waiting[count:]
        tokens = np.array([np.resize(row.tokens, length) for row in taken], np.int32)
        mask = np.array([np.pad(row.mask, (0, length - len(row.mask))) for row in taken])
        batches.append((mx.array(tokens), mask))
    return batches


def _some(dataset: Dataset, shares: int = 1) -> list[TokenRow]:
    """Draw from the whole file, which may be sorted."""
    count = min(len(dataset), shares * _MOST_ROWS)
    rows, room = [], shares * _MOST_TOKENS
    for index in np.random.default_rng(0).choice(len(dataset), count, replace=False).tolist():
        rows.append(_shortened(*dataset.sequence(index)))
        if (room := room - len(rows[-1].tokens)) <= 0:
            break
    return rows


def _shortened(tokens: npt.NDArray[Any], mask: npt.NDArray[Any]) -> TokenRow:
    mask = mask.astype(bool) if mask[1:].any() else np.ones(len(tokens), bool)
    places = np.arange(np.flatnonzero(mask)[-1] + 1)
    places = places[(places < _FIRST_TOKENS) | (places >= len(places) - _LAST_TOKENS)]
    return TokenRow(tokens[places], mask[places])


def _stand_in(tokenizer: Any, question: str, answer: str) -> TokenRow:
    if tokenizer.chat_template:
        turn = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True)
    else:
        prompt = tokenizer.encode(f"{question}\n")
    tokens = np.array(prompt + tokenizer.encode(answer, add_special_tokens=False))
    return TokenRow(tokens, np.arange(len(tokens)) >= len(prompt))
